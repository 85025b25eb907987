"""What the tests of Arrow tables and of text collators share."""

import pytest
import torch

WORDS = {word: number for number, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", *"abcde"])}


@pytest.fixture
def unchecked(monkeypatch):
    """Switches off the self-checks, which would hide a difference."""
    for module in ("arrow", "collation"):
        monkeypatch.setattr(f"slabloader.known.{module}.confirm", lambda *_: None)


def is_in_slab(batch):
    tensors = [value for value in batch.values() if torch.is_tensor(value)]
    return any(hasattr(tensor.untyped_storage(), "slab_field") for tensor in tensors)


class Shifting:
    def prepare_decoder_input_ids_from_labels(self, labels):
        return labels.roll(1, 1) + torch.randint(9, ())


def random_collator(rng, hf, tokenizer):
    tokenizer.padding_side = rng.choice(["left", "right"])
    tokenizer.model_input_names = rng.choice([["input_ids"], *[["input_ids", "attention_mask"]] * 3])
    multiple = {"pad_to_multiple_of": rng.choice([None, 4])}
    padding, most = rng.choice(
        [(True, None)] * 4 + [("longest", 3), ("max_length", 10), ("max_length", 5), (True, 4), (False, None)]
    )
    options = multiple | {"padding": padding, "max_length": most}
    fill = {"label_pad_token_id": rng.choice([-100, 0])}
    masks = {"mlm": rng.random() < 0.7, "seed": rng.choice([None, None, 0, 5]), "mlm_probability": 0.5}
    collator = rng.choice(
        [
            hf.default_data_collator,
            hf.DefaultDataCollator(),
            hf.DataCollatorWithPadding(tokenizer, **options),
            hf.DataCollatorForTokenClassification(tokenizer, **options, **fill),
            hf.DataCollatorForSeq2Seq(tokenizer, rng.choice([None, Shifting()]), **options, **fill),
            hf.DataCollatorForLanguageModeling(tokenizer, **multiple, **masks),
        ]
    )
    if rng.random() < 0.25:
        return hf.trainer_utils.RemoveColumnsCollator(
            collator, ["input_ids", "attention_mask", "label", "labels"]
        )
    return collator
