"""The form of a table's model, in headless Chromium."""

import pytest

import trainctl
from tests.serving.page_client import printed
from tests.support.processes import Process
from tests.tabular.samples import customer_rows, fit_table, write

expect = pytest.importorskip("playwright.sync_api", reason="needs Playwright, from the dev extra").expect
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("guard")]

MARKUP = "<img src=x onerror=document.title=1>"


def test_a_visitor_fills_in_a_row_and_gets_what_predict_gives(tab):
    rows = [row | {"plan": row["plan"].replace("plus", MARKUP)} for row in customer_rows()]
    write("customers.csv", [{name.replace("age", f"age {MARKUP}"): cell for name, cell in row.items()} for row in rows])
    fit_table()
    model = trainctl.load("run")
    (url,) = printed(Process("serve", "run", "--port", 0))
    tab.goto(url)
    age, plan, spend = (tab.locator("#cells").get_by_label(name) for name in ("age <img", "plan", "spend"))
    note, answer, button = tab.locator("#note"), tab.locator("#answer"), tab.get_by_role("button", name="Predict")

    def expect_prediction(plan):
        (row,) = model.predict({f"age {MARKUP}": 30, "plan": plan, "joined": None, "spend": 412.5})
        expect(answer.locator("h2")).to_have_text(row["prediction"])
        expect(answer).to_contain_text(f"{row['confidence']:.0%}")

    button.click()
    expect(note).to_have_text("The model needs at least one value.")
    age.fill("thirty")
    age.press("Enter")
    expect(note).to_have_text(f"'thirty' in the column 'age {MARKUP}' is not a number.")

    age.fill("30")
    spend.fill("412,5")
    plan.click()
    expect(tab.get_by_role("option")).to_have_count(3)
    tab.get_by_role("option", name=MARKUP).click()
    button.click()
    expect_prediction(MARKUP)

    plan.fill("gold")
    plan.press("Enter")
    expect(answer.locator("h2")).to_have_count(0)
    button.click()
    expect_prediction("gold")
    assert tab.title() == "trainctl"
    assert tab.locator("#cells img").count() == 0
