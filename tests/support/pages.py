"""Reading and working a page in the browser."""

TREE = {"body": "Body", "body.0": "Block", "body.0.conv": "Conv", "body.1": "Block", "body.1.norm": "Norm", "z": "Head"}
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


def names(page):
    return page.locator("#tree tbody th").evaluate_all("cells => cells.map(cell => cell.title)")


def cells(page, name):
    return page.locator("#tree tbody tr").nth(names(page).index(name)).locator("td").all_inner_texts()


def click(page, label):
    page.locator("#layers").get_by_role("button", name=label, exact=True).first.click()


def box(page, selector):
    return page.locator(selector).first.evaluate("node => node.getBoundingClientRect().toJSON()")


def tip(page):
    return page.inner_text("#tip") if page.is_visible("#tip") else None
