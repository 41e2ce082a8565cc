from .archive import read_invoice, save_summary
from .crm import crm
from .help import return_deadline, search_help
from .mail import send_email
from .orders import change_address, get_order
from .payments import list_charges, refund
from .shipping import track_parcel

TOOLS = [
    crm.find_customer,
    crm.add_note,
    get_order,
    change_address,
    list_charges,
    refund,
    read_invoice,
    save_summary,
    send_email,
    track_parcel,
    search_help,
    return_deadline,
]
