"""Which statements feed a model, by their names alone."""

import textwrap

import pytest

from instrument.adapters.loop import statements


@pytest.mark.parametrize(
    "source",
    [
        """
        for x, y in loader:  # data
            rate = schedule(step)
            x = (  # data
                scale(x)
            )
            x.clamp_(0, 1)  # data
            mask = make_mask()  # data
            hidden = encoder(x, mask)  # model
            hidden = pool(hidden)  # forward
            loss = head(hidden, y)  # model
            accuracy = score(hidden, y)
            losses.append(loss)
        """,
        """
        x = first()  # data
        while True:
            self.model.train()
            loss = self.model(x)  # model
            self.coming = load()  # data
            x = self.coming["x"]  # data
            save(x)
        """,
        """
        for _ in range(9):
            x = items.send(loss)  # data
            loss = step(x)  # model
        """,
        """
        for _ in range(9):
            guess = model(text)  # model
            text = append(text, guess)
        """,
    ],
)
def test_roles(source, tmp_path):
    lines = ["def loop(self):", *textwrap.dedent(source).strip().replace("\n", "\n ").split("\n")]
    lines[1] = f" {lines[1]}"
    (file := tmp_path / "loop.py").write_text("\n".join(lines))
    exec(compile(file.read_text(), str(file), "exec"), names := {})
    by_line = statements.of_lines(names["loop"].__code__)
    marked = {at: line.partition("# ")[2] for at, line in enumerate(lines, 1) if "# " in line}
    models = {by_line[at] for at, role in marked.items() if role == "model"}
    found = {each.first: role for each, role in statements.roles(by_line.values(), models).items()}
    assert found == {at: role for at, role in marked.items() if role != "model"}


@pytest.mark.parametrize(
    ("line", "makes_arguments"),
    [
        ("for batch in loader: step(batch)", True),
        ("batch = load(); step(batch)", True),
        ("announce(); step(batch)", False),
    ],
)
def test_statements_on_one_line_count_as_one(line, makes_arguments, tmp_path):
    (file := tmp_path / "loop.py").write_text(line)
    [statement] = statements.of_lines(compile(line, str(file), "exec")).values()
    assert statement.makes_arguments == makes_arguments


def test_code_with_no_source_has_no_statements():
    assert statements.of_lines(compile("x = 1", "<string>", "exec")) == {}
