"""Fine-tunes a tiny BERT with LoRA, through Hugging Face's Trainer and `datasets`.

Usage: with_trainer.py OUTPUT_FOLDER [CHECKPOINT]. It reads `reviews.jsonl` and `pretrained/` in the current folder.
"""

import sys

import datasets
import peft
import torch
import transformers

transformers.set_seed(7)
reviews = datasets.load_dataset("json", data_files="reviews.jsonl", split="train")
reviews = reviews.map(lambda row: {"input_ids": list(row["text"].encode())}, remove_columns="text")
base = transformers.BertForSequenceClassification.from_pretrained("pretrained", dtype=torch.float32)
adapters = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"], r=16, lora_dropout=0.1)
settings = transformers.TrainingArguments(
    sys.argv[1],
    max_steps=4,
    save_steps=2,
    eval_strategy="steps",
    eval_steps=3,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    use_cpu=True,
    report_to=[],
)
model = peft.get_peft_model(base, adapters)
trainer = transformers.Trainer(model, settings, train_dataset=reviews, eval_dataset=reviews.take(4))
trainer.train(resume_from_checkpoint=sys.argv[2] if len(sys.argv) > 2 else None)
