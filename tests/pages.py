"""What a user does on the HTML report."""


def tooltips(page, across=0.6):
    """What is under the pointer on each row."""
    page.locator("canvas").scroll_into_view_if_needed()
    box, texts = page.locator("canvas").bounding_box(), []
    for y in range(36, int(box["height"]), 15):
        page.mouse.move(box["x"] + box["width"] * across, box["y"] + y)
        texts += page.locator("#tooltip:visible").all_text_contents()
    return texts
