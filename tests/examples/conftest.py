from tests.agent.conftest import no_real_provider, serve  # noqa: F401
