"""Loss of pretrained language models after one-shot pruning, with no retraining.

Transformers does not accept the `tokenizers` of the `ci` extra, so use a separate environment:

    pip install . torch transformers && python -m tests.benchmarks.experiments.pretrained_pruning

The text is English prose from Python's own `pydoc_data`.
"""

import pydoc_data.topics

import numpy as np
import torch
import transformers

import fracax

MODEL_CLASSES = {
    "google-t5/t5-small": transformers.AutoModelForSeq2SeqLM,
    "FacebookAI/roberta-base": transformers.AutoModelForMaskedLM,
    "google-bert/bert-base-cased": transformers.AutoModelForMaskedLM,
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
}
SPARSITIES = 0.3, 0.5
PARAGRAPH_COUNT, TOKEN_COUNT, MASKED_FRACTION = 24, 48, 0.15
IGNORED_LABEL = -100


def load_paragraphs():
    text = "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = {" ".join(paragraph.split()) for paragraph in text.split("\n\n")}
    prose = sorted(x for x in paragraphs if len(x) > 300 and not set(x) & set("*=>|"))
    return list(np.random.default_rng(0).choice(prose, PARAGRAPH_COUNT, replace=False))


def make_batch(model_name, model):
    """Returns inputs and labels. T5's labels are the dense model's own German translations."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    prefix = "translate English to German: " if model.config.is_encoder_decoder else ""
    texts = [prefix + paragraph for paragraph in load_paragraphs()]
    tokens = tokenizer(texts, truncation=True, max_length=TOKEN_COUNT, return_tensors="pt")
    input_ids = tokens["input_ids"]
    if model.config.is_encoder_decoder:
        labels = model.generate(input_ids, max_new_tokens=32, num_beams=1)[:, 1:]
        labels = labels.masked_fill(labels == tokenizer.pad_token_id, IGNORED_LABEL)
        return {"input_ids": input_ids, "labels": labels}
    if MODEL_CLASSES[model_name] is transformers.AutoModelForCausalLM:
        return {"input_ids": input_ids, "labels": input_ids}
    is_masked = torch.tensor(np.random.default_rng(0).random(input_ids.shape) < MASKED_FRACTION)
    is_masked[:, [0, -1]] = False
    return {
        "input_ids": input_ids.masked_fill(is_masked, tokenizer.mask_token_id),
        "labels": input_ids.masked_fill(~is_masked, IGNORED_LABEL),
    }


def prune_by_raw_magnitude(params, sparsity):
    """Applies one threshold to the raw magnitudes of the default selection, as PyTorch does."""
    names = [name for name, flag in fracax.select_prunable_params(params).items() if flag]
    magnitudes = np.concatenate([np.abs(params[name]).ravel() for name in names])
    threshold = np.quantile(magnitudes, sparsity, method="lower", overwrite_input=True)
    return params | {name: params[name] * (np.abs(params[name]) > threshold) for name in names}


@torch.no_grad()
def measure_model(model_name):
    model = MODEL_CLASSES[model_name].from_pretrained(model_name, dtype=torch.float32)
    batch = make_batch(model_name, model)
    params = {name: param.numpy().copy() for name, param in model.named_parameters()}

    def compute_loss(new_params):
        for name, param in model.named_parameters():
            param.copy_(torch.tensor(np.asarray(new_params[name])))
        return model(**batch).loss.item()

    mask = fracax.select_prunable_params(params)
    excluded = [name for name in params if params[name].ndim > 1 and not mask[name]]
    print(f"{model_name}: dense loss {compute_loss(params):.2f}; excluded matrices {excluded}")
    for label, prune in ("prune_params", fracax.prune_params), ("raw", prune_by_raw_magnitude):
        losses = [f"{compute_loss(prune(params, x)):.2f} at {x:.0%}" for x in SPARSITIES]
        report = fracax.compute_sparsity(prune(params, 0.9))
        empty_count = sum(fraction == 1 for fraction in report.per_leaf.values())
        print(f"  {label}: {', '.join(losses)}; {empty_count} empty matrices at 90%", flush=True)


if __name__ == "__main__":
    for name in MODEL_CLASSES:
        measure_model(name)
