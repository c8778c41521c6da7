"""One prompt: its turns and tools, and the content key under which a cache stores it."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Prompt:
    """A chat. Plain text is a chat of one user turn."""

    messages: list[Message]
    """Each has a `role` (system, user, assistant or tool), a string `content`, and perhaps `tool_calls`."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """Tool schemas."""

    @classmethod
    def of(cls, value: "PromptLike") -> "Prompt":
        """The prompt for a string, a list of messages, or a mapping with `messages` and `tools`."""
        if isinstance(value, Prompt):
            return value
        if isinstance(value, str):
            return cls([{"role": "user", "content": value}])
        if isinstance(value, dict):
            return cls(value["messages"], value.get("tools") or [])
        return cls(value)

    @classmethod
    def from_json(cls, stored: str) -> "Prompt":
        """The inverse of `to_json`."""
        return cls(**json.loads(stored))

    def to_json(self) -> str:
        """The stored form. Keys inside tools keep their order, because templates render it."""
        messages = [dict(sorted(message.items())) for message in self.messages]
        return json.dumps({"messages": messages, "tools": self.tools}, ensure_ascii=False, separators=(",", ":"))

    @property
    def text(self) -> str:
        """Everything the prompt says, with no template: for display and for model-free baselines."""
        parts = [json.dumps(self.tools, ensure_ascii=False)] if self.tools else []
        for message in self.messages:
            parts.append(message["content"])
            if calls := message.get("tool_calls"):
                parts.append(json.dumps(calls, ensure_ascii=False))
        return "\n\n".join(part for part in parts if part)


PromptLike = Prompt | str | list[Message] | dict[str, Any]


def content_key(stored: str) -> str:
    """32 hex digits that identify a prompt, from its `to_json` form."""
    return hashlib.blake2b(stored.encode(), digest_size=16).hexdigest()
