from pydantic import SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_file=".env", extra="ignore")

    dry_run: bool = False
    database_url: str = "sqlite:///data/shop.db"
    crm_url: str = "https://crm.example.com"
    crm_token: str
    stripe_url: str = "https://api.stripe.com"
    stripe_api_key: SecretStr
    shipping_url: str = "https://shipping.example.com"
    shipping_api_key: str
    mail_url: str = "https://mail.example.com"
    mail_api_key: str
    s3_url: str = "https://s3.eu-west-1.amazonaws.com"
    s3_bucket: str = "shop-support"
    aws_access_key_id: str
    aws_secret_access_key: SecretStr


settings = Settings()
