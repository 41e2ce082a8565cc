"""Every exception that this package raises."""


class SandboxError(Exception):
    """Base class. The message is written for a person, and says what to do."""


class PolicyError(SandboxError):
    """The policy cannot be used. The message starts with the file and line."""


class ToolError(SandboxError):
    """A tool's definition cannot be used."""


class IsolationError(SandboxError):
    """This machine cannot confine a tool as its policy asks."""


class StoreError(SandboxError):
    """The store cannot be opened, read or written."""


class RunError(SandboxError):
    """There is no such run or call, or it cannot be resumed in this way."""


class ApprovalError(SandboxError):
    """A request cannot be answered: it is unknown, expired or already answered."""


class AuditError(SandboxError):
    """The log does not verify."""


class ChangesError(SandboxError):
    """A run's changes cannot be shown, applied or taken back."""


class ModelError(SandboxError):
    """The model's endpoint gave no usable answer."""


class Refusal(SandboxError):
    """Stops one call inside the gate, which turns it into a `Result`. The model reads it."""


class InvalidArguments(Refusal):
    """The arguments are not strict JSON, or do not fit the tool's schema."""


class OverBudget(Refusal):
    """The call would pass one of its budgets."""


class LimitReached(SandboxError):
    """Raised by a built-in tool that stops at a limit, with what it has so far."""

    def __init__(self, limit: str, value: object = None) -> None:
        super().__init__(limit)
        self.limit = limit
        self.value = value
