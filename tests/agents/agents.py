"""How each coding agent is set up, as in docs/reference/clients.md, and how the model calls its tools."""

import json
import sys

import weather
from model import call


class Codex:
    router = None
    mcp_tool = "mcp__weather__forecast"
    summary_request = "CONTEXT CHECKPOINT COMPACTION"
    resume = ("resume", "--last")

    def shell(self, command):
        return call("exec_command", cmd=command)

    def view(self, name):
        return call("view_image", path=name)

    def run(self, desk, prompt, *options):
        config = f"""
            model = "strata"
            model_provider = "strata"
            model_context_window = {desk.context}
            check_for_update_on_startup = false
            analytics.enabled = false

            [model_providers.strata]
            name = "Strata"
            base_url = "{desk.url}/v1"
            wire_api = "responses"
            env_key = "STRATA_API_KEY"

            [mcp_servers.weather]
            command = "{sys.executable}"
            args = ["{weather.__file__}"]
            required = true
            default_tools_approval_mode = "approve"
        """
        desk.write(".codex/config.toml", config)
        options = ["--skip-git-repo-check", "--sandbox", "danger-full-access", *options]
        program = "node_modules/@openai/codex-linux-*/vendor/*/bin/codex"
        return desk.run(program, "exec", *options, prompt, STRATA_API_KEY=desk.key)


class ClaudeCode:
    mcp_tool = "mcp__weather__forecast"
    summary_request = "Respond with TEXT ONLY"
    resume = ("--continue",)

    def __init__(self, router=None):
        self.router = router

    def shell(self, command):
        return call("Bash", command=command)

    def view(self, name):
        return call("Read", file_path=name)

    def run(self, desk, prompt, *options, **variables):
        servers = {"mcpServers": {"weather": {"command": sys.executable, "args": [weather.__file__]}}}
        url, key = self.router or (desk.url, desk.key)
        return desk.run(
            "node_modules/@anthropic-ai/claude-code-linux-*/claude",
            *["--mcp-config", json.dumps(servers), "--allowedTools", "Bash,Read,mcp__weather", *options, "-p", prompt],
            ANTHROPIC_BASE_URL=url,
            ANTHROPIC_AUTH_TOKEN=key,
            ANTHROPIC_MODEL="strata",
            CLAUDE_CODE_MAX_CONTEXT_TOKENS=desk.context,
            CLAUDE_CODE_MAX_OUTPUT_TOKENS=8192,
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1,
            CLAUDE_CODE_TMPDIR=desk.home / "tmp",
            DISABLE_AUTOUPDATER=1,
            DISABLE_TELEMETRY=1,
            **variables,
        )


class OpenCode:
    mcp_tool = "weather_forecast"
    summary_request = "context summarization agent"
    resume = ("--continue",)

    def shell(self, command):
        return call("bash", command=command, description="Shows a file")

    def view(self, name):
        return call("read", filePath=name)

    def run(self, desk, prompt, *options):
        model = {
            "limit": {"context": desk.context, "output": 8192},
            "modalities": {"input": ["text", "image", "pdf"], "output": ["text"]},
        }
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{desk.url}/v1", "apiKey": desk.key},
            "models": {"strata": model},
        }
        config = {
            "model": "strata/strata",
            "provider": {"strata": provider},
            "mcp": {"weather": {"type": "local", "command": [sys.executable, weather.__file__]}},
            "autoupdate": False,
            "share": "disabled",
        }
        desk.write(".config/opencode/opencode.json", json.dumps(config))
        off = {f"OPENCODE_DISABLE_{name}": 1 for name in ("MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")}
        return desk.run("node_modules/opencode-linux-*/bin/opencode", "run", *options, prompt, **off)
