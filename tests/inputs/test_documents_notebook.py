import json


def test_a_notebook_gives_its_cells_and_their_text_output(write, load):
    blob = "iVBOR" * 100
    outputs = [
        {"output_type": "stream", "text": ["10%\r100%\n", "done\r\n"]},
        {"output_type": "display_data", "data": {"image/png": blob, "text/plain": "<Figure>"}},
        {"output_type": "execute_result", "data": {"text/html": ["<table><tr><td>a<td>1"], "text/plain": "a 1"}},
        {"output_type": "execute_result", "data": {"text/plain": ["42"]}},
        {"output_type": "error", "traceback": ["\x1b[0;31mKeyError\x1b[0m: 'a'"]},
    ]
    cells = [
        {"cell_type": "markdown", "source": f"# Café ![](data:image/png;base64,{blob})"},
        {"cell_type": "code", "source": ["a = 1\n", "a"], "outputs": outputs},
    ]
    write({"a.ipynb": json.dumps({"cells": cells})})
    assert load("a.ipynb").split("\n\n[output]\n") == [
        "[cell 1: markdown]\n# Café ![](data:image/png;base64,...)\n\n[cell 2: code]\na = 1\na",
        *["100%\ndone", "[image]", "a | 1", "42", "KeyError: 'a'\n"],
    ]


def test_a_broken_notebook_is_read_as_it_is(write, load, notices):
    write({"a.ipynb": '{\n<<<<<<< HEAD\n "cells": []'})
    assert load("a.ipynb") == '{\n<<<<<<< HEAD\n "cells": []'
    assert "not a notebook" in notices[0]
