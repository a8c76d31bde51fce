"""torchvision's ImageNet recipe from tar shards, in a run that is saved and then resumed."""

import pytest

import aiotensor as at
from tests.images.pictures import photographs, write_tar

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.mark.torch
@pytest.mark.slow
def test_a_resumed_run_ends_with_the_weights_of_one_that_never_stopped(cpu, tmp_path):
    torch = pytest.importorskip("torch")
    for shard in range(3):
        members = {}
        for number in range(4):
            members |= {f"{number}.jpg": photographs()[number % 2], f"{number}.cls": b"%d" % (number % 2)}
        write_tar(tmp_path / f"train-{shard:03}.tar", members)

    def new_run():
        steps = [at.augment.TrivialAugment(), at.augment.Erase(0.1)]
        recipe = at.Image(
            224, crop="random_resized", flip=True, interpolation="bicubic", mean=MEAN, std=STD, augment=steps
        )
        shards = at.TarShards(f"{tmp_path}/train-{{000..002}}.tar")
        source = {"image": shards["jpg"], "label": shards["cls"]}
        loader = at.DataLoader(cpu, source, 4, shuffle=True, convert={"image": recipe}, framework="torch")
        model = torch.nn.Sequential(torch.nn.AvgPool2d(56), torch.nn.Flatten(), torch.nn.Linear(48, 2))
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "loader": loader}

    def train(run, saves=False):
        for epoch in range(2):
            for step, batch in enumerate(run["loader"]):
                run["optimizer"].zero_grad()
                torch.nn.functional.cross_entropy(run["model"](batch["image"]), batch["label"]).backward()
                run["optimizer"].step()
                if saves and (epoch, step) == (0, 1):
                    at.save(tmp_path / "checkpoint", run).wait()
        return run["model"].state_dict()

    expected, run = train(new_run(), saves=True), new_run()
    at.load_blocking(cpu, tmp_path / "checkpoint", into=run)
    assert not torch.equal(run["model"][2].weight, expected["2.weight"])
    torch.testing.assert_close(train(run), expected, rtol=0, atol=0)
