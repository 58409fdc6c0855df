from tests.licensing.conftest import no_system_keyring, simple  # noqa: F401
