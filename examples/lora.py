"""Fine-tune a pretrained language model with LoRA, on the language reference that comes with Python.

pip install transformers peft
python examples/lora.py               # on every GPU of this machine
python examples/lora.py --devices 2   # on two of them, or on two CPU ranks if it has none
"""

import argparse
from pydoc_data.topics import topics

import lightning as L
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForLanguageModeling

import lightning_hetero  # noqa: F401  (registers strategy="hetero")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class FineTuning(L.LightningModule):
    def __init__(self, name=MODEL, rate=5e-4):
        super().__init__()
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16)).train()
        self.rate = rate

    def training_step(self, batch):
        outputs = self.model(**batch)
        self.log("loss", outputs.loss, prog_bar=True)
        return outputs.loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch).loss, batch_size=len(batch["labels"]), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], lr=self.rate)


def paragraphs(name=MODEL, longest=128):
    """The tokenized paragraphs, and a collate function that pads them and their labels."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = dict.fromkeys(" ".join(each.split()) for topic in topics.values() for each in topic.split("\n\n"))
    rows = [tokenizer(text, truncation=True, max_length=longest) for text in texts if len(text) > 80]
    return rows, DataCollatorForLanguageModeling(tokenizer, mlm=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="A causal language model on the Hugging Face Hub, or a folder.")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--output", default="lora-adapter", help="The folder for the trained adapter.")
    args = parser.parse_args()

    L.seed_everything(0)
    rows, collate = paragraphs(args.model)
    training = DataLoader(rows[32:], batch_size=1, shuffle=True, collate_fn=collate)
    validation = DataLoader(rows[:32], batch_size=1, collate_fn=collate)
    trainer = L.Trainer(
        strategy="hetero",
        devices=args.devices,
        accumulate_grad_batches=16,
        gradient_clip_val=1.0,
        max_steps=args.steps,
        log_every_n_steps=1,
        enable_checkpointing=False,
    )
    module = FineTuning(args.model)
    trainer.validate(module, validation)
    trainer.fit(module, training)
    trainer.validate(module, validation)
    if trainer.is_global_zero:
        module.model.save_pretrained(args.output)


if __name__ == "__main__":
    main()
