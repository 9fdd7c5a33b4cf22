"""transformers' Trainer and accelerate's loops with `jit`, against the same code without it."""

import accelerate
import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch.testing import assert_close
from torch.utils.data import DataLoader

import gradplan
from gradplan._replay.paths import NEW_PATH

STEPS = 8
# Of the largest change that training makes to a weight.
TOLERANCE = {"no": 1e-3, "bf16": 3e-2}


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """Trainer leaves its precision in the environment."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def llama():
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))


def with_lora():
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def samples():
    """Each has padding, and a column that Trainer must know the model not to take."""
    generator = torch.Generator().manual_seed(1)
    for row, ids in enumerate(torch.randint(3, 32, (32, 8), generator=generator)):
        mask = torch.arange(8) < 7 - row % 3
        yield {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100), "row": row}


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_same_weights(model, expected, start, precision):
    change = (weights(expected) - weights(start)).abs().max().item()
    assert change > 1e-3
    assert_close(weights(model), weights(expected), rtol=0, atol=TOLERANCE[precision] * change)


def assert_compiled(step, calls):
    report = gradplan.explain(step)
    assert all(each.why == NEW_PATH for each in report.eager_causes), report
    assert report.compiled_calls >= calls - 3, report


def train(model, folder, resume=None, **settings):
    defaults = {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(
        folder, max_steps=STEPS, use_cpu=True, disable_tqdm=True, logging_steps=1, **defaults | settings
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[*samples()], eval_dataset=[*samples()])
    trainer.train(resume)
    return trainer


SET_UPS = {
    "adamw": (llama, {"optim": "adamw_torch_fused", "learning_rate": 0.01, "adam_epsilon": 1e-5}),
    "accumulation": (llama, {"gradient_accumulation_steps": 2}),
    "bf16": (llama, {"bf16": True, "gradient_accumulation_steps": 2}),
    "checkpointing": (llama, {"gradient_checkpointing": True}),
    "lora": (with_lora, {"gradient_accumulation_steps": 2}),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_trainer_runs_a_jit_model_compiled_and_matches_eager(name, tmp_path):
    build, settings = SET_UPS[name]
    precision = "bf16" if settings.get("bf16") else "no"
    ours = train(gradplan.jit(build()), tmp_path, **settings)
    assert_compiled(ours.model, STEPS * ours.args.gradient_accumulation_steps)
    loss = ours.evaluate()["eval_loss"]
    eager = train(build(), tmp_path, **settings)
    assert loss == pytest.approx(eager.evaluate()["eval_loss"], rel=TOLERANCE[precision] / 10)
    assert_same_weights(ours.model, eager.model, build(), precision)


def test_trainer_saves_and_resumes_a_jit_model(tmp_path):
    first = train(gradplan.jit(llama()), tmp_path, save_strategy="steps", save_steps=4)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-8")
    assert_close(weights(saved), weights(first.model), rtol=0, atol=0)
    resumed = train(gradplan.jit(llama()), tmp_path, resume=str(tmp_path / "checkpoint-4"))
    assert_same_weights(resumed.model, first.model, llama(), "no")


def accelerated(precision, wrap_model=lambda model: model, wrap_step=lambda step: step):
    model = wrap_model(llama())
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-2)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, 2 * STEPS)
    model, optimizer, loader, scheduler = accelerator.prepare(
        model, optimizer, DataLoader([*samples()], batch_size=2), scheduler
    )

    @wrap_step
    def step(batch):
        del batch["row"]
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        return accelerator.gather(loss.detach()).item()

    for batch in loader:
        step(batch)
    assert scheduler.scheduler.last_epoch == STEPS
    return accelerator.unwrap_model(model, keep_fp32_wrapper=False), step


@pytest.mark.parametrize("precision", TOLERANCE)
def test_accelerates_loop_runs_a_jit_model(precision):
    model, _ = accelerated(precision, wrap_model=gradplan.jit)
    assert_compiled(model, 2 * STEPS)
    assert_same_weights(model, accelerated(precision)[0], llama(), precision)


@pytest.mark.parametrize("precision", TOLERANCE)
def test_accelerates_optimizer_steps_within_a_jit_step(precision):
    model, step = accelerated(precision, wrap_step=gradplan.jit)
    assert_compiled(step, 2 * STEPS)
    assert_same_weights(model, accelerated(precision)[0], llama(), precision)
