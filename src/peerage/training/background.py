"""The background text of `finetune`: ordinary text, on which the model's predictions should not change."""

import itertools
import logging
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from peerage.data.corpus import Dataset, get_tokens
from peerage.evaluation.loss import sample_evenly
from peerage.models.sampling import Sampler
from peerage.models.text_generation import TextGenerator
from peerage.runs.config import FinetuneConfig
from peerage.utils.devices import create_autocast_context
from peerage.utils.progress import ProgressLog

type TokenIds = NDArray[Any]

logger = logging.getLogger(__name__)

_SAMPLING_BATCH_SIZE = 128
_SPAN_LENGTH = 256


def get_background_tokens(
    model: TextGenerator, config: FinetuneConfig, dataset: Dataset | None = None
) -> TokenIds:
    """Return about `config.background_tokens` tokens of `dataset`, or else of text that `model` generates."""
    if dataset is None:
        return _sample_tokens(model, config)
    span_count = max(config.background_tokens // _SPAN_LENGTH, 1)
    return sample_evenly(get_tokens(dataset, model.tokenizer).ids, span_count, _SPAN_LENGTH)


def _sample_tokens(model: TextGenerator, config: FinetuneConfig) -> TokenIds:
    """The rise in loss on text that a model generated estimates the KL divergence from that model."""
    logger.info("With no --background, sampling %s tokens from the model", f"{config.background_tokens:,}")
    # A longer sequence would exceed both the requested token count and what the model can attend to.
    length = min(config.context, max(config.background_tokens, model.max_len))
    sequence_count = max(config.background_tokens // length, 1)
    prompts = torch.tensor([model.tokenizer.encode_prompt("")] * sequence_count, device=model.device)
    progress, samples = ProgressLog(logger, "Sampling", "tokens", sequence_count * (length - 1)), []
    with create_autocast_context(model.device, config.precision):
        for index, prompt in enumerate(prompts.split(_SAMPLING_BATCH_SIZE)):
            stream = itertools.islice(model.stream_tokens(prompt, Sampler(), config.seed + index), length - 1)
            samples.append(torch.cat([prompt, *progress.track(stream, len)], dim=1).flatten())
    return np.append(torch.cat(samples).cpu().numpy(), model.tokenizer.eos_token_id)
