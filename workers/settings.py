"""All configuration, from NODEWISE_* environment variables. docs/service.md lists each."""

import base64
import binascii
import os
import re
from pathlib import Path

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from nodewise.workers.processes import SETTINGS_PREFIX

HOST_PATTERN = r"([A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(:[0-9]{1,5})?"
PREFIX_PATTERN = r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*/?"


def _most_of_the_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 4 // 5


class Settings(BaseSettings):
    # An error must not repeat its input, which may be a secret.
    model_config = SettingsConfigDict(env_prefix=SETTINGS_PREFIX, env_ignore_empty=True, hide_input_in_errors=True)

    data: Path = Path("nodewise-data")
    redis_url: str | None = Field(default=None, pattern="^(rediss?|unix)://")
    server_url: str | None = Field(default=None, pattern="^https?://")
    public_url: str | None = None
    token: SecretStr | None = None
    webhook_secret: SecretStr | None = None
    outbound_hosts: str = ""
    runtime_pythons: str = ""
    max_upload_bytes: int = Field(default=4 << 30, gt=0)
    job_timeout_seconds: float = Field(default=3600, gt=0)
    job_memory_bytes: int = Field(default_factory=_most_of_the_memory, gt=0)
    max_queued_jobs: int = Field(default=1000, gt=0)
    drain_seconds: float = Field(default=30, ge=0, allow_inf_nan=False)
    retention_days: float | None = Field(default=None, gt=0)
    retention_bytes: int | None = Field(default=None, gt=0)
    lease_seconds: float = Field(default=15, ge=1)
    worker_absence_seconds: float = Field(default=600, gt=0, le=10**9)
    client_timeout_seconds: float = Field(default=60, gt=0, allow_inf_nan=False)
    webhook_timeout_seconds: float = Field(default=15, gt=0, le=3600)

    @field_validator("webhook_secret")
    @classmethod
    def _is_signing_key(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is not None:
            prefix, _, key = secret.get_secret_value().partition("_")
            try:
                valid = prefix == "whsec" and base64.b64decode(key + "==")
            except binascii.Error:
                valid = False
            if not valid:
                raise ValueError("it must be whsec_ followed by a key in base64")
        return secret

    @field_validator("public_url")
    @classmethod
    def _is_plain_address(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(f"https?://{HOST_PATTERN}{PREFIX_PATTERN}", url):
            raise ValueError("it must be of the form https://HOST[:PORT][/PATH], in ASCII")
        return url

    @property
    def listed_pythons(self) -> list[str]:
        return list(filter(None, map(str.strip, self.runtime_pythons.split(","))))

    def lists_host(self, host: str, port: int) -> bool:
        spellings = {host, f"[{host}]", f"[{host}]:{port}" if ":" in host else f"{host}:{port}"}
        return any(entry.strip().lower() in spellings for entry in self.outbound_hosts.split(","))
