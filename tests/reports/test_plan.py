"""The report of a plan, from answers that are built by hand."""

import ast
import csv
import io
import json
import re

import pytest

from lightning_gpuprof.reports import render_plans
from lightning_gpuprof.reports.run.prediction import step_time_mark
from lightning_gpuprof.reports.view import View
from lightning_gpuprof.schema.plan import Question, Recipe
from lightning_gpuprof.schema.records import Note
from tests.support.pages import DESKTOP, PHONE
from tests.support.plans import PRICE, answer, plan

HOSTILE = '<img src=x onerror=alert(1)>"\x1b[2J|`\n=1'
EIGHT = plan("lora", 0.4, gpus=8, batch=2, step_time_range_s=(0.32, 0.8))  # 40,000 tokens/s, for 2.5 hours
SEVERAL = answer(
    EIGHT,
    plan("lora+checkpointing", 0.5, gpus=8, batch=2, step_time_range_s=(0.45, 0.9)),
    plan("lora", 0.32, batch=2),
    plan("qlora", 0.64, gpus=8, batch=2),
    plan("full", 2.0, gpus=8, batch=2, sharding="fsdp", exposed_communication_s=1.5),
    plan("full+checkpointing", peak=160),
)


def report(plans, form="table", top=None, **question):
    return render_plans(plans, Question(devices=["L40S"], **question), form, View(top=top))


def paragraphs(plans, **question):
    return [" ".join(paragraph.split()) for paragraph in report(plans, **question).split("\n\n")]


def rows(text):
    return {int(row[0]): re.split(r"  +", row[1]) for row in re.findall(r"^(\d+)\. (.*)", text, re.MULTILINE)}


def test_one_sentence_gives_the_best_way_with_its_ranges_and_why_the_others_lose():
    assert paragraphs(SEVERAL)[0] == (
        "The fastest way is lora with DDP on 8 x L40S at batch 2: 20,000 to 50,000 tokens/s, for 2.00 to 5.00 hours "
        f"and a cost of 32.0 to 80.0 ({step_time_mark('NVIDIA L40S', gpus=8)}); on usual links, "
        "qlora with DDP reaches 62% of that rate, as it dequantises its weights; "
        "full with FSDP reaches 20% of that rate, as it waits on communication for 75% of a step."
    )


@pytest.mark.parametrize(
    ("rival", "reason"),
    [
        (plan("full", peak=59), "full on 1 x L40S does not fit, by 12.0 GB"),
        (plan("lora", gpus=2, batch=8, peak=59), "lora with DDP at batch 8 does not fit, by 12.0 GB"),
        (
            plan("script+checkpointing", gpus=2, peak=47),
            "your method with checkpointing and DDP leaves no safe margin, as it reserves 48.0 GB of 48.0 GB",
        ),
        (plan("lora+checkpointing", 2.0, gpus=2, batch=2), "50% of that rate, as it recomputes activations"),
        (plan("lora", 1.0, batch=2), "lora on 1 x L40S reaches 50% of that rate, as it has fewer GPUs"),
        (
            plan("full", 2.0, gpus=2, batch=2),
            "trains 8.00 G weights against 40.0 M and keeps part of its work in float32",
        ),
        (
            plan("lora", 0.625, gpus=2, sharding="fsdp"),
            "lora with FSDP reaches 80% of that rate, as it has a smaller batch",
        ),
        (
            plan("lora", 2.0, gpus=2, batch=2, device="NVIDIA L4"),
            "2 x L4 reaches 50% of that rate, as it has a slower GPU",
        ),
        (plan("lora", 1.001, gpus=2, batch=2, sharding="zero1"), "lora with ZeRO-1 is as fast"),
        # It does recompute, but its figures put the gap down to communication.
        (
            plan("lora+checkpointing", 2.0, gpus=2, batch=2, exposed_communication_s=0.9),
            "as it waits on communication for 45% of a step",
        ),
    ],
)
def test_a_reason_comes_from_the_figures(rival, reason):
    assert paragraphs(answer(plan("lora", 1.0, gpus=2, batch=2), rival))[0].endswith(f"{reason}.")


def test_adapters_and_a_longer_backward_are_reasons_and_a_slightly_smaller_batch_is_none():
    plans = answer(plan("head", 1.0, batch=100), plan("lora", 2.0, batch=99), plan("bias", 3.0, batch=99))
    plans.recipes["lora"].blocks_in_backward = 4
    lora, bias = paragraphs(plans)[0].split("; ")[1:]
    assert lora.endswith("as it runs backward through more blocks and also runs adapters")
    assert bias == "bias reaches 33% of that rate."


def test_it_names_a_simpler_way_that_is_nearly_as_fast():
    best = plan("qlora", 0.97, gpus=2, sharding="fsdp")
    remark = "A simpler way, plan 2 (lora with DDP on 2 x L40S), reaches 97% of that rate."
    assert remark in paragraphs(answer(best, plan("lora", 1.0, gpus=2)))
    assert "simpler" not in report(answer(best, plan("full", 1.0, gpus=2), plan("lora", 1.1, gpus=2)))


def test_the_arguments_are_for_ddp_where_sharding_gains_under_a_hundredth():
    text = report(answer(plan("full", 0.995, gpus=2, sharding="fsdp"), plan("full", 1.0, gpus=2)))
    assert "arguments for plan 2" in text and 'strategy="ddp"' in text and "fully_shard" not in text


def test_it_says_where_the_largest_batch_makes_a_very_large_update():
    plans = answer(plan("full", 1.0, gpus=8, batch=500))
    assert paragraphs(plans)[1].startswith("Plan 1 has 4,000 samples in an update")
    assert "--global-batch" not in report(plans, global_batch=4000) + report(SEVERAL)


def test_it_says_where_the_winner_depends_on_the_links():
    assert paragraphs(SEVERAL)[1].endswith("is a guess: on slow ones plan 3 (qlora with DDP on 8 x L40S) wins.")
    assert "depends" not in report(answer(EIGHT, plan("lora", 0.32, batch=2)))


def test_with_a_price_it_names_the_cheapest_unless_that_is_the_fastest():
    cheapest = "The cheapest is plan 5 (lora on 1 x L40S), at a cost of 32.0 for 16.0 hours."
    assert cheapest in paragraphs(SEVERAL, price=PRICE)
    assert "cheapest" not in report(SEVERAL) + report(answer(EIGHT, plan("lora", 0.5, batch=2)), price=PRICE)


def test_a_script_is_told_where_it_stands_as_it_is():
    others = [plan("full", 1.0 + slower, batch=4, accumulate=2) for slower in range(9)]
    text = report(answer(*others, plan("full", batch=8, peak=59, as_written=True)))
    assert "Your script as it is, on 1 x L40S, is plan 10: it does not fit, by 12.0 GB." in text and 10 in rows(text)


def test_the_table_marks_each_methods_best_and_keeps_the_numbers_of_the_ranking():
    table = rows(report(SEVERAL))
    assert table[1] == ["lora *", "8", "DDP", "yes", "2", "20.0", "20,000-50,000", "2.00-5.00", "32.0-80.0"]
    assert table[6] == ["full+ckpt", "1", "-", "no", "1", "160", "-", "-", "-"]
    assert [number for number, row in table.items() if "*" in row[0]] == [1, 3, 4] and 2 not in table
    assert list(rows(report(SEVERAL, top=2))) == [1, 2] and len(rows(report(SEVERAL, top=0))) == 6


def test_a_long_ranking_stays_short_and_shows_every_method_count_and_device():
    methods, devices = ("head", "norm", "lora", "qlora", "full"), ("NVIDIA L40S", "NVIDIA L4")
    plans = answer(
        *(
            plan(method, (1 + place) * (1 + 3 * age), gpus=gpus, device=device)
            for place, method in enumerate(methods)
            for age, device in enumerate(devices)
            for gpus in (1, 4, 8)
        )
    )
    shown = [plans.plans[number - 1] for number in rows(report(plans))]
    assert len(shown) <= 5 + 6
    assert {each.method for each in shown if (each.gpus, each.device) == (8, "NVIDIA L40S")} == set(methods)
    assert len({(each.gpus, each.device) for each in shown}) == 6


def test_no_column_is_empty():
    images = plan("full", 0.5, batch=64, accumulate=4, tokens_per_s=None, hours=None, cost=None)
    text = report(answer(images))
    assert rows(text) == {1: ["full", "1", "yes", "64 x 4", "20.0", "128"]}
    assert "128 samples/s" in text and "accumulate_grad_batches=4" in text and "hours" not in text


def test_where_nothing_fits_it_says_what_would_help():
    first, second, *rest = paragraphs(answer(plan("full", peak=160), plan("lora+checkpointing", peak=59)))
    assert first.endswith("the nearest, lora+checkpointing on 1 x L40S at batch 1, does not fit, by 12.0 GB.")
    assert "--methods qlora" in second and "--gpus 2" in second
    assert "checkpointing" not in second and "--precision" not in second and "Trainer" not in "".join(rest)


def test_the_advice_is_for_this_gpu_and_this_shortfall():
    advice = paragraphs(answer(plan("full", peak=300, device="Tesla T4", precision="16-mixed")))[1]
    assert "--gpus 8 or more" in advice and "bf16" not in advice  # 300 GB need 6.25 cards of 48
    assert "expandable_segments" not in advice and "expandable_segments" in report(answer(plan("full", peak=47)))


def test_json_and_csv_have_every_plan():
    plans = json.loads(report(SEVERAL, "json", top=1))["plans"]
    lines = list(csv.DictReader(io.StringIO(report(SEVERAL, "csv", top=1))))
    assert [each["tokens_per_s"] for each in plans] == [40000, 32000, 25000, 8000, 6250, None]
    assert [line["tokens_per_s"] for line in lines] == ["40000.0", "32000.0", "25000.0", "8000.0", "6250.0", ""]
    assert (lines[0]["number"], lines[0]["slow_link_step_time_s"]) == ("1", "0.8")


def hostile_answer():
    recipe = Recipe(adapted=[HOSTILE], trained=[HOSTILE], blocks=[HOSTILE], rank=16)
    notes = [Note("x", HOSTILE)]
    return answer(plan("lora", 1.0, gpus=2, sharding="fsdp"), model=HOSTILE, notes=notes, recipes={"lora": recipe})


def test_names_stay_text_in_the_terminal_in_markdown_and_in_the_code():
    assert "\x1b" not in report(hostile_answer())
    assert json.loads(report(answer(EIGHT, model="no UTF-8: \udcff"), "json"))["model"].startswith("no UTF-8")
    before, code, after = re.split(r"^```\w*$", report(hostile_answer(), "markdown"), flags=re.MULTILINE)
    assert "<img" not in before + after
    assert [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)].count(HOSTILE) == 3


def test_names_stay_text_on_the_page(show):
    page = show(report(hostile_answer(), "html"))
    assert page.locator("img").count() == 0 and "<img src=x" in page.inner_text("h1")


@pytest.mark.parametrize("screen", [DESKTOP, PHONE])
def test_the_page_has_the_same_with_a_chart_and_all_plans(show, screen):
    page = show(report(SEVERAL, "html"), **screen)
    assert page.inner_text("#verdict p >> nth=0") == paragraphs(SEVERAL)[0]
    assert page.locator("#best tbody tr").count() == 5
    assert page.locator("details:has-text('All 6 plans') tbody tr").count() == 6
    assert page.locator("pre").count() == 3 and page.inner_text("pre >> nth=0") in report(SEVERAL)
    slow, fast, alone = page.locator("[data-chart='Tokens/s'] i").evaluate_all(
        "bars => bars.map(bar => bar.style.width)"
    )[:3]
    assert (slow, fast, alone) == ("40%", "60%", "12.5%")
    assert page.evaluate("document.documentElement.scrollWidth") == screen["viewport"]["width"]
