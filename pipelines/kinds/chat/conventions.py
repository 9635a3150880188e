"""The names to which other tools give a meaning in chat data. Each is honoured, or makes a bad record.

They are those of TRL, LlamaFactory, axolotl, torchtune, verl, ms-swift, and OpenAI's chat and responses
forms. Any other column or key is metadata, and the summary lists it.
"""

import enum


class Meaning(enum.Enum):
    CONVERSATION = enum.auto()
    QUESTION = enum.auto()
    INPUT = enum.auto()
    """It follows the instruction in the user's message, or is that message."""
    HISTORY = enum.auto()
    ANSWER = enum.auto()
    CHOICE = enum.auto()
    """The better of two answers. It is trained on only if --text-column names it."""
    REFERENCE = enum.auto()
    """An answer, or only the result that answers are scored by. So it too has to be named."""
    SYSTEM = enum.auto()
    TOOLS = enum.auto()
    TEMPLATE_SETTINGS = enum.auto()
    VERDICT = enum.auto()
    """False for an answer that the model should not give. It judges the last, and the rest is the prompt."""
    MEDIA = enum.auto()
    UNSUPPORTED = enum.auto()


KNOWN_COLUMNS = {
    Meaning.CONVERSATION: ("messages", "conversations", "conversation"),
    Meaning.QUESTION: ("instruction", "prompt", "question", "query"),
    Meaning.INPUT: ("input", "context"),
    Meaning.HISTORY: ("history",),
    Meaning.ANSWER: ("output", "completion", "response"),
    Meaning.CHOICE: ("chosen", "preferred_output"),
    Meaning.REFERENCE: ("answer",),
    Meaning.SYSTEM: ("system", "system_prompt", "system_message", "instructions"),
    Meaning.TOOLS: ("tools", "functions"),
    Meaning.TEMPLATE_SETTINGS: ("chat_template_kwargs", "enable_thinking"),
    Meaning.VERDICT: ("label", "kto_tag", "tag"),
    Meaning.MEDIA: ("image", "images", "video", "videos", "audio", "audios"),
    Meaning.UNSUPPORTED: ("documents", "loss_mask"),
}
"""Of several with one meaning, the first that is filled is used."""
MEANING_OF = {name: meaning for meaning, names in KNOWN_COLUMNS.items() for name in names}

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}

TRAINED_IF = {
    **dict.fromkeys(("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "trainable", "training", "loss"), True),
    "masked": False,
}
"""The keys that say whether a message is trained on, and the value by which they say yes."""

UNSUPPORTED_KEYS = {
    *("train_detail", "training_detail", "reasoning_training_detail"),
    *("ipython", "refusal", "tools", "functions", "tool_plan", "tool_results", "tool_responses"),
    *("channel", "recipient", *KNOWN_COLUMNS[Meaning.MEDIA]),
}
"""A message that fills one is a bad record, unless the template itself reads that key."""

TEXT_PART_TYPES = ("text", "input_text", "output_text")
TEXT_PART_KEYS = ("text", "value", "content")
