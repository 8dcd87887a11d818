"""All that turns requests into tokens and tokens into text, for the base model or for an adapter."""

from ropeway.router.requests.validation import Validator
from ropeway.router.settings import RouterSettings
from ropeway.router.text.model_folder import ModelFolder
from ropeway.router.text.prompt import Prompts
from ropeway.router.text.token_bytes import TokenBytes


class ModelText:
    def __init__(self, model: ModelFolder, settings: RouterSettings, rows: int | None = None) -> None:
        self.model = model
        self.rows = rows  # The tokens in an adapter's embedding, if it has resized that.
        self.prompts = Prompts(model, settings.tool_format, settings.trust_message_tokens)
        self.pieces = TokenBytes(model.tokenizer)
        self.validator = Validator(model, self.prompts, settings.separate_reasoning)
