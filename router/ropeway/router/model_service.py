"""All that a router has for one model: its text, its queue and its workers."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from ropeway.protos.link import config_digest
from ropeway.router.api.adapter_texts import AdapterTexts
from ropeway.router.api.inference import Inference
from ropeway.router.auth.access import Access
from ropeway.router.monitoring.request_tracker import RequestTracker
from ropeway.router.processes.board import ModelBoard
from ropeway.router.scheduling.dispatcher import Dispatcher
from ropeway.router.scheduling.quotas import Quotas
from ropeway.router.settings import ServedModel
from ropeway.router.text.model_folder import read_model_folder
from ropeway.router.workers.discovery import keep_linked
from ropeway.telemetry.logs import log_context, phase


class ModelService:
    def __init__(
        self,
        served: ServedModel,
        quotas: Quotas,
        tracker: RequestTracker,
        board: ModelBoard | None,
        labels: dict[str, str],
    ) -> None:
        """`labels` go on the model's metrics, and on the log of its workers' comings and goings."""
        self.served = served
        self.board = board
        self.labels = labels
        self.opened = False  # Set once, when enough of its workers have first joined.
        settings = served.settings
        with phase("Read the tokenizer", **labels):
            model = read_model_folder(
                served.folder, served.random_weights, settings.chat_template, settings.max_image_tokens
            )
        self.dispatcher = Dispatcher(settings, quotas, config_digest(served.folder), shared=board)
        self.fleet = self.dispatcher.fleet
        self._texts = AdapterTexts(served.folder, model, settings, self.fleet)
        self.inference = Inference(served.names, self._texts, settings, self.dispatcher, tracker, board)

    def ready(self) -> bool:
        return self.opened and bool(self.fleet.ready())

    def start(self, access: Access) -> list[asyncio.Task[None]]:
        """Start the tasks that connect to its workers and follow them."""
        work: list[Coroutine[Any, Any, None]] = [
            keep_linked(self.served.workers, self.fleet, curve=access.curve),
            self.fleet.watch(),
            self._texts.follow(),
        ]
        return [asyncio.create_task(each, context=log_context(**self.labels)) for each in work]
