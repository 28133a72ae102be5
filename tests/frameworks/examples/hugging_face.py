"""`python hugging_face.py OUT [BACKEND]` trains with the Trainer, and then with Accelerate.

With BACKEND it makes the group first. Rank 0 saves the weights and the backend's name to OUT.
"""

import os
import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

BATCH = 4


def make_model():
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    shape = {"vocab_size": 50, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**shape, **no_dropout, bos_token_id=0, eos_token_id=0))


def with_trainer(rows, size):
    settings = TrainingArguments(
        "trainer",
        use_cpu=True,
        per_device_train_batch_size=BATCH // size,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.5,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(make_model(), settings, train_dataset=rows, eval_dataset=rows)
    trainer.train()
    return trainer.model.state_dict(), trainer.evaluate()["eval_loss"]


def with_accelerate(rows, size):
    accelerator, model = Accelerator(cpu=True), make_model()
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.SGD(model.parameters(), lr=0.5),
        torch.utils.data.DataLoader(rows, BATCH // size),
    )
    for inputs in loader:
        optimizer.zero_grad()
        loss = model(**inputs).loss
        accelerator.backward(loss)
        optimizer.step()
    return accelerator.unwrap_model(model).state_dict(), accelerator.gather(loss).mean().item()


if __name__ == "__main__":
    if sys.argv[2:]:
        dist.init_process_group(sys.argv[2])
    tokens = torch.randint(50, (16, 8), generator=torch.Generator().manual_seed(1))
    rows, size = [{"input_ids": t, "labels": t} for t in tokens], int(os.getenv("WORLD_SIZE", "1"))
    results = [with_trainer(rows, size), with_accelerate(rows, size)]
    if not dist.is_initialized():
        torch.save((None, results), sys.argv[1])
    elif dist.get_rank() == 0:
        torch.save((dist.group.WORLD.name(), results), sys.argv[1])
