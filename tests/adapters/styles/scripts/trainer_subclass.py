"""Hugging Face's Trainer with a loss of one's own, metrics, the best model kept, and a last prediction."""

import json

import torch
import torch.nn.functional as F
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

torch.manual_seed(0)
losses = {True: [], False: []}


class Weighted(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits, labels, weight=torch.tensor([1.0, 2.0]))
        losses[model.training].append(loss.item())
        return (loss, outputs) if return_outputs else loss


rows = [{"input_ids": ids, "labels": int(ids[0] > 3)} for ids in torch.randint(1, 7, (100, 4))]
sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
arguments = TrainingArguments(
    "out",
    num_train_epochs=3,
    learning_rate=1e-2,
    per_device_eval_batch_size=10,
    eval_strategy="epoch",
    save_strategy="epoch",
    load_best_model_at_end=True,
    report_to=[],
    disable_tqdm=True,
    use_cpu=True,
)
trainer = Weighted(
    BertForSequenceClassification(BertConfig(vocab_size=8, **sizes)),
    arguments,
    train_dataset=rows[:80],
    eval_dataset=rows[80:],
    compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
)
trainer.train()
trainer.evaluate()
trainer.predict([{"input_ids": row["input_ids"]} for row in rows[:15]])
truth = {
    "train": {"loss": losses[True], "batch_size": [8] * 30},
    "eval": {"loss": losses[False]},
    "predict": {"batch_size": [10, 5]},
}
print(json.dumps(truth))
