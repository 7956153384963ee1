"""An MCP server on standard input and output, with one tool."""

import json
import sys

DESCRIPTION = "Gives the forecast for a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def answer(method, params):
    match method:
        case "initialize":
            about = {"serverInfo": {"name": "weather", "version": "1"}, "capabilities": {"tools": {}}}
            return {"result": {"protocolVersion": params["protocolVersion"], **about}}
        case "tools/list":
            return {"result": {"tools": [{"name": "forecast", "description": DESCRIPTION, "inputSchema": SCHEMA}]}}
        case "tools/call":
            return {"result": {"content": [{"type": "text", "text": f"Sleet in {params['arguments']['city']}"}]}}
    return {"error": {"code": -32601, "message": f"no method {method}"}}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            reply = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
