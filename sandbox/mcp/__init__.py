"""The client of a policy's MCP servers, and `sandbox mcp`'s server. The SDK is imported late."""
