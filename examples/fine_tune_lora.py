"""Fine-tunes DistilGPT2 with LoRA under transformers' Trainer. It downloads 350 MB of weights.

The one line for gradplan is `gradplan.jit(model)`. The text is Python's language reference, unless you name
a file. This needs `pip install transformers accelerate peft`.
"""

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import transformers
from peft import LoraConfig, get_peft_model

import gradplan

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--length", type=int, default=64)
parser.add_argument("--rate", type=float, default=2e-3)
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--eager", action="store_true")
parser.add_argument("--save", type=Path, help="a folder for the adapter")
args = parser.parse_args()

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
text = args.text.read_text(errors="replace") if args.text else "\n\n".join(topics.values())
paragraphs = dict.fromkeys(" ".join(each.split()) for each in text.split("\n\n"))
samples = [tokenizer(each, truncation=True, max_length=args.length) for each in paragraphs if len(each) > 100]
if len(samples) < 64:
    parser.error(f"the text has {len(samples)} paragraphs of over 100 characters, but needs 64")
validation = samples[:: len(samples) // 16][:16]
training = [each for each in samples if each not in validation]

model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
is_gpt2 = model.config.model_type == "gpt2"  # whose linear layers are transposed
lora = LoraConfig(
    task_type="CAUSAL_LM",
    r=8,
    lora_alpha=16,
    lora_dropout=0.05,
    target_modules="all-linear",
    fan_in_fan_out=is_gpt2,
)
model = get_peft_model(model, lora)
model.print_trainable_parameters()
if not args.eager:
    model = gradplan.jit(model)

with tempfile.TemporaryDirectory() as folder:
    trainer = transformers.Trainer(
        model,
        transformers.TrainingArguments(
            folder,
            max_steps=args.steps,
            learning_rate=args.rate,
            warmup_steps=args.steps // 10,
            per_device_train_batch_size=4,
            per_device_eval_batch_size=4,
            gradient_accumulation_steps=2,
            bf16=args.bf16,
            use_cpu=not transformers.utils.is_torch_cuda_available(),
            logging_steps=10,
            save_strategy="no",
        ),
        data_collator=transformers.DataCollatorForLanguageModeling(
            tokenizer, mlm=False, pad_to_multiple_of=32
        ),
        train_dataset=training,
        eval_dataset=validation,
    )
    print(f"perplexity {math.exp(trainer.evaluate()['eval_loss']):.1f} before training")
    trainer.train()
    print(f"perplexity {math.exp(trainer.evaluate()['eval_loss']):.1f} after training")

if args.save:
    model.save_pretrained(args.save)
if not args.eager:
    print(gradplan.explain(model))
