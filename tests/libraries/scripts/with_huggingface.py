"""accelerate, the Trainer and sentence-transformers, on a tiny BERT and a tokenizer made here."""

import accelerate
import datasets
import numpy as np
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from torch.utils.data import DataLoader
from tracing import DATA, Noisy, regression, scenario

WORDS = [f"w{number}" for number in range(40)]
TOKENS, BATCH = 260, 32  # more than 64 KiB of ids

specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
tokenizer = transformers.BertTokenizer({word: number for number, word in enumerate(specials + WORDS)})
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
config = transformers.BertConfig(vocab_size=len(tokenizer), **sizes)


def sentences(seed):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(WORDS, TOKENS + number % 5)) for number in range(3 * BATCH)]


def arguments(kind, **settings):
    defaults = {
        "use_cpu": True,
        "num_train_epochs": 2,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "dataloader_num_workers": 2,
        "dataloader_pin_memory": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": [],
    }
    return kind("output", **defaults | settings)


def noting(kind, seen):
    class Noting(kind):
        def training_step(self, model, inputs, *rest, **keywords):
            return super().training_step(model, seen.note(inputs), *rest, **keywords)

    return Noting


def pretrain(name, dataset, checkpoint=None, **settings):
    with scenario(name) as seen:
        model = transformers.BertForMaskedLM(config)
        masking = transformers.DataCollatorForLanguageModeling(tokenizer, seed=7)  # it holds a generator
        settings = arguments(transformers.TrainingArguments, **settings)
        trainer = noting(transformers.Trainer, seen)(model, settings, masking, dataset, table)
        trainer.train(resume_from_checkpoint=checkpoint)
        seen.keep_weights(model)
        seen.keep("loss", trainer.evaluate()["eval_loss"])


with scenario("accelerate") as seen:
    accelerator = accelerate.Accelerator(cpu=True)
    loader = DataLoader(Noisy(), 4, shuffle=True, num_workers=2)
    model, loader = accelerator.prepare(torch.nn.Linear(Noisy.WIDTH, 1), loader)
    seen.fit(model, loader, lambda batch: regression(model, batch))
    seen.keep("after a skip", list(accelerator.skip_first_batches(loader, 3)))

table = datasets.Dataset.from_dict(dict(tokenizer(sentences(0))))
pretrain("Trainer", table, save_strategy="steps", save_steps=4)
pretrain("Trainer resumed", table, "output/checkpoint-4")
pretrain("Trainer, persistent, killed", table, dataloader_persistent_workers=True)
undispatched = {"dispatch_batches": False}  # the dispatcher would copy each batch
stream = table.to_iterable_dataset(num_shards=3).shuffle(seed=0, buffer_size=16)
pretrain("Trainer, stream", stream, max_steps=6, accelerator_config=undispatched)

with scenario("sentence-transformers") as seen:
    transformers.BertModel(config).save_pretrained(DATA / "bert")
    tokenizer.save_pretrained(DATA / "bert")
    model = st.SentenceTransformer(str(DATA / "bert"), device="cpu")
    pairs = datasets.Dataset.from_dict({"anchor": sentences(1), "positive": sentences(2)})
    settings = arguments(st.SentenceTransformerTrainingArguments, batch_sampler="no_duplicates")
    kind = noting(st.SentenceTransformerTrainer, seen)
    kind(model, settings, pairs, loss=MultipleNegativesRankingLoss(model)).train()
    seen.keep_weights(model)
