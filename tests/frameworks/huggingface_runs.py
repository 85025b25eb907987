"""An Accelerator on the CPU, and a Trainer that notes its batches."""

import accelerate
import torch
import transformers

from slabloader import huggingface
from tests.frameworks.data import Augmented, seed_all

prepare, TrainerMixin, Trainer = huggingface.prepare, huggingface.TrainerMixin, transformers.Trainer
skip_first_batches, prepare_data_loader = (
    accelerate.skip_first_batches,
    accelerate.data_loader.prepare_data_loader,
)


def accelerator(**configuration):
    return accelerate.Accelerator(
        cpu=True, dataloader_config=accelerate.DataLoaderConfiguration(**configuration)
    )


class Sentences(Augmented):
    """Random tokens, so that a worker's seed shows in the weights. `source` is not the model's."""

    def __getitem__(self, index):
        super().__getitem__(index)
        tokens = [index + 1, *torch.randint(1, 32, (index % 4,)).tolist()]
        return {"input_ids": tokens, "labels": index % 2, "source": f"file {index}"}


def pad_in_torch(samples):
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    return {
        "input_ids": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True),
        "attention_mask": torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), batch_first=True),
        "labels": torch.tensor([sample["labels"] for sample in samples]),
    }


class NotingTrainer(Trainer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.seen = []

    def compute_loss(self, model, inputs, *arguments, **keywords):
        self.seen.append({name: value.tolist() for name, value in inputs.items()})
        return super().compute_loss(model, inputs, *arguments, **keywords)


class SlabTrainer(TrainerMixin, NotingTrainer):
    pass


_BERT = transformers.BertForSequenceClassification  # imported once, before the forks


def trainer(kind, folder, dataset, collator=pad_in_torch, settings=None, **keywords):
    seed_all(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = _BERT(transformers.BertConfig(vocab_size=32, max_position_embeddings=8, **sizes))
    defaults = {
        "use_cpu": True,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "dataloader_num_workers": 1,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    arguments = transformers.TrainingArguments(str(folder), **defaults | (settings or {}))
    return kind(model, arguments, collator, train_dataset=dataset, eval_dataset=dataset, **keywords)


transformers.logging.disable_progress_bar()
