"""The MCP servers that a policy names. The SDK is imported only when one of them starts."""
