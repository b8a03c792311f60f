"""Tables as people save them give the clean table's rows, or a message that names the place."""

import csv
import io
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpumodel.analysis.scenario import RESULTS, SETTINGS
from gpumodel.calibration.rigs.runs import MEASURES
from gpumodel.errors import InputError
from gpumodel.inference.infer import INFERENCE_SETTINGS
from gpumodel.readers.tables import csv_chunks, read_table

FUZZ = settings(derandomize=True, deadline=None, database=None, max_examples=100)
COLUMNS = {"gpu": str, "model": str, "p2p": bool, "bus_gb_s": float, "measured_tokens_per_s_per_gpu": float}
COLUMNS |= dict.fromkeys(["gpus_per_node", "nodes", "seq_len", "micro_batch", "params"], int)
CLEAN = "gpu,gpus_per_node,seq_len,bus_gb_s\n4090,4,2048,2.5\nH100,8,512,\n"
ROWS = [
    {"gpu": "4090", "gpus_per_node": 4, "seq_len": 2048, "bus_gb_s": 2.5},
    {"gpu": "H100", "gpus_per_node": 8, "seq_len": 512},
]
HEADER = ["gpu", "gpus_per_node", "seq_len", "bus_gb_s"]


def read(source, **options):
    return read_table(source.encode() if isinstance(source, str) else source, COLUMNS, **options)


def write_csv(frame):
    return "".join(csv_chunks(frame))


def workbook(rows, edit=lambda book: None, replace=(b"", b"")):
    book, saved, edited = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    edit(book)
    book.save(saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as new:
        for part in old.namelist():
            new.writestr(part, old.read(part).replace(*replace) if "sheet1" in part else old.read(part))
    return edited.getvalue()


FORMS = {
    "clean": CLEAN,
    "excel unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "german": "GPU;GPUs per node;Seq-Len;Bus GB/s\n4090;4,0;2.048;2,5\nH100;8;512;\n",
    "french": "gpu;gpusPerNode;Sequence length;BUS_GB_S\n4090;4;2\u00a0048;2,50\nH100;8;512;\n".encode("cp1252"),
    "thousands": CLEAN.replace("2048", '"2,048"').replace(",4,", ",4.000,"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "titles": "Runs; March, April\nModel:,llama\n\n,,,\n" + CLEAN + ",,,\n\n",
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators on rows": CLEAN.replace("2.5\n", "2.5,\n").replace("512,", "512,,"),
    "empty column": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", " , "),
    "joined files": CLEAN.replace("H100", "# the second host\n" + ",".join(HEADER) + "\nH100"),
    "markdown": "| gpu | GPUs/node | seq len | bus (GB/s) |\n|---|--:|--|--|\n|4090|4|2048|2.5|\n|H100|8|512| |\n",
    "fenced": f"```csv\n{CLEAN}```\n",
    "full-width digits": CLEAN.replace("512", "\uff15\uff11\uff12"),
    "xlsx": workbook([["Runs"], [], [None, *HEADER], [None, 4090.0, 4, "2048", 2.5], [], [None, "H100 ", 8.0, 512]]),
    "frame": pd.DataFrame([[4090.0, 4.0, 2048, 2.5], ["H100", 8.0, 512, np.nan]], columns=HEADER, index=[7, 7]),
    "nullable frame": pd.read_csv(io.StringIO(CLEAN)).convert_dtypes().set_index("gpu"),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_rows(form):
    table = read(FORMS[form])
    assert repr(table.rows) == repr(ROWS)  # types too
    assert (table.errors, table.warnings, len(table.given)) == (["", ""], [], 4)


def test_what_was_given_is_kept(tmp_path):
    (tmp_path / "t.csv").write_text('Title\nCard,id,,id,Seq-Len\n4090,007,x,"a\nb",4.0\n\nH100,NA,,,8B\n')
    table = read_table(tmp_path / "t.csv", COLUMNS, aliases={"card": "gpu"})
    assert list(table.given) == ["Card", "id", "column 3", "id (2)", "Seq-Len"]
    assert list(zip(*table.given.values(), strict=True)) == [
        ("4090", "007", "x", "a\nb", "4.0"),
        ("H100", "NA", "", "", "8B"),
    ]
    assert table.rows == [{"gpu": "4090", "seq_len": 4}, {"gpu": "H100", "seq_len": "8B"}]
    assert table.row_numbers == [3, 6]


@pytest.mark.parametrize(
    ("separator", "column", "cell", "other", "expected"),
    [
        (",", "bus_gb_s", "1.024", "", 1.024),
        (",", "bus_gb_s", "1,024", "", None),
        (",", "bus_gb_s", "1,024", "2.5", 1024),
        (",", "bus_gb_s", "1.024", "2,5", None),
        ("\t", "bus_gb_s", "1.024", "", 1.024),
        (";", "bus_gb_s", "1.024", "", None),
        (";", "bus_gb_s", "1,024", "", None),
        (";", "bus_gb_s", "1,024", "2,5", 1.024),
        (";", "bus_gb_s", "1.024", "2,5", 1024),
        (";", "bus_gb_s", "0,125", "", 0.125),
        (";", "bus_gb_s", "1.024,5", "", 1024.5),
        (";", "bus_gb_s", "1'024.5", "", 1024.5),
        (";", "bus_gb_s", "\u22122,5", "", -2.5),
        (";", "bus_gb_s", "2,5 GB/s", "", 2.5),
        *[(",", "bus_gb_s", text, "", text) for text in ["5 Gb/s", "5 MB/s", "GB/s"]],
        (",", "seq_len", "2,048", "", 2048),
        (";", "seq_len", "2.048", "", 2048),
        (";", "seq_len", "2,048", "2,5", None),
        (",", "seq_len", "4.000", "", None),
        (",", "seq_len", "4,000", "", 4000),
        (",", "seq_len", "4.000", "2.5", 4),
        (";", "seq_len", "4.000", "2,5", 4000),
        (",", "seq_len", "2.5", "", 2.5),
        (";", "params", "8,03E+09", "", 8_030_000_000),
        (",", "params", "1,00,00,000", "", 10_000_000),
        *[(",", "params", text, "", text) for text in ["8B", "nan", "inf", "1e999", "1,2,3", "-", ".", "9" * 5000]],
    ],
    ids=lambda value: str(value)[:12],
)
def test_numbers(separator, column, cell, other, expected):
    table = read(f'{column}{separator}measured_tokens_per_s_per_gpu\n"{cell}"{separator}"{other}"\n7{separator}\n')
    assert [row.get(column) for row in table.rows] == [expected, 7]
    assert table.errors[0].startswith(f"Row 2, column '{column}': '{cell}' could be") == (expected is None)
    assert table.errors[1] == ""


@pytest.mark.parametrize(
    ("separator", "cell", "other", "advice"),
    [(",", "1,354", "7", "1.354"), (",", "1.354", "2,5", "1.3540"), (";", "1,354", "7", "1,3540")],
)
def test_the_advice_for_an_unclear_cell_can_be_followed(separator, cell, other, advice):
    def table(cell):
        return read(f'gpu{separator}bus_gb_s\nA{separator}"{cell}"\nB{separator}"{other}"\n')

    assert table(cell).errors[0].endswith(f"Write 1354 or {advice}.")
    assert table(advice).rows[0]["bus_gb_s"] == 1.354


def test_a_count_with_thousands_shows_the_decimal_mark():
    assert read("seq_len;bus_gb_s\n2.048;1,125\n").rows == [{"seq_len": 2048, "bus_gb_s": 1.125}]


def test_a_ragged_row_spoils_no_other():
    table = read(CLEAN + "4090,4,2,048,2.5\n4090,4\n4090,4,2,048,\n")
    assert table.rows[:2] == ROWS
    assert [error[:17] for error in table.errors] == [
        "",
        "",
        "Row 4 has 5 cells",
        "Row 5 ends before",
        "Row 6 has 5 cells",
    ]
    assert table.given["column 5"][2] == "2.5"


def test_a_row_of_totals_is_no_run():
    assert [error[:25] for error in read("id,nodes\na,1\nTotal,1\n").errors] == ["", "Row 3 starts with 'Total'"]


def test_two_columns_for_one_setting_must_agree():
    table = read("seq_len,Seq Len\n512,512.0\n,64\n512,64\n")
    assert table.rows == [{"seq_len": 512}, {"seq_len": 64}, {}]
    assert table.errors[:2] == ["", ""]
    assert table.errors[2].startswith("Row 4, column 'Seq Len': 64 here")


@pytest.mark.parametrize(
    ("header", "meant"),
    {
        "micro_bach": "micro_batch",
        "batch size": "micro_batch",
        "num_gpus": "gpus_per_node",
        "mdoel": "model",
        "Seq len (tokens)": "seq_len",
        "Bus Gbps": "bus_gb_s",
        "Bus Gb/s": "gigabits",
    }.items(),
)
def test_a_mistyped_column_is_reported(header, meant):
    (warning,) = read(f"gpu,{header}\n4090,1\n").warnings
    assert header in warning and meant in warning


RUNS = SETTINGS | MEASURES


def with_header(header, row=None, known=RUNS):
    text = f"{','.join(header)}\n{row or ','.join('1' * len(header))}\n"
    return read_table(text.encode(), {name: declared.kind for name, declared in known.items()})


@pytest.mark.parametrize(
    ("advice", "headers"),
    {
        "If it means bus_gb_s, rename it.": ["Bus bandwidth (GB/s)", "busbw"],
        "If it means inter_gbps_per_node, rename it.": ["Network (Gbit/s)"],
        "If it means micro_batch, rename it.": ["per_device_train_batch_size", "Batch per GPU", "train_micro_batch"],
        "If it means seq_len, rename it.": ["context_length", "block_size"],
        "If it means precision, rename it.": ["dtype", "mixed_precision"],
        "If it means strategy, rename it.": ["zero_stage"],
        "If it means tp, rename it.": ["tensor_parallel", "tensor_model_parallel_size"],
        "If it means lora_rank, rename it.": ["lora_r"],
        "If it means checkpointing, rename it.": ["gradient_checkpointing"],
        "If it means heads, rename it.": ["num_attention_heads"],
        "If it means nodes, rename it.": ["Node count"],
        "Give gpus_per_node and nodes instead.": ["GPU count", "Number of GPUs", "world_size"],
        "Give micro_batch and seq_len instead.": ["Tokens per GPU"],
        "Give micro_batch and grad_accum instead.": ["global_batch_size", "Total batch size"],
    }.items(),
)
def test_a_setting_under_another_name_is_reported_and_not_adopted(advice, headers):
    for header in headers:
        table = with_header(["model", "gpu", header])
        assert (list(table.rows[0]), table.doubtful) == (["model", "gpu"], True)
        assert all(name in table.warnings[0] for name in [header, *advice.replace(",", " ").split()] if name in RUNS)


@pytest.mark.parametrize(
    "header",
    [
        ["gpu", "GPU name", "gpus_per_node", "nodes", "world_size", "precision", "dtype"],
        ["gpu", *RESULTS, "date", "owner", "run name", "hostname", "loss", "lr", "seed", "dataset", "notes", "x"],
    ],
)
def test_every_other_column_is_named_but_raises_no_doubt(header):
    table = with_header(header)
    (warning,) = table.warnings
    assert [title for title in header if repr(title) not in warning] == list(table.rows[0])
    assert not table.doubtful


@pytest.mark.parametrize(
    ("known", "header", "row", "expected"),
    [
        (RUNS, "max_seq_length,GAS,loss", "8192,8,liger", {"seq_len": 8192, "grad_accum": 8, "loss": "liger"}),
        (
            RUNS,
            "max_seq_length,seq_len,precision",
            "8192,64,fp8",
            {"max_seq_len": 8192, "seq_len": 64, "precision": "fp8"},
        ),
        (INFERENCE_SETTINGS, "input_len,OSL,concurrency", "9,8,7", {"prompt_tokens": 9, "new_tokens": 8, "batch": 7}),
        (INFERENCE_SETTINGS, "precision", "fp8", {"weight_format": "fp8"}),
    ],
)
def test_a_name_with_one_meaning_is_read(known, header, row, expected):
    table = with_header(["gpu", *header.split(",")], f"4090,{row}", known)
    assert (table.rows, table.warnings) == ([{"gpu": "4090", **expected}], [])


@pytest.mark.parametrize("header", ["inter_GBps_per_node", "max_seq_len", "load_in_4bit"])
def test_a_column_that_is_easily_misread_raises_a_doubt(header):
    assert with_header(["gpu", header]).doubtful


def test_text_is_read_and_written_without_pandas():
    code = (
        "import sys; sys.modules['pandas'] = None\n"
        "from gpumodel.readers import tables\n"
        "print(tables.csv_text(tables.read_table(b'gpu;nodes\\n=A;2', {'gpu': str, 'nodes': int}).rows))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["gpu,nodes", "'=A,2"]


def test_formulas_give_their_saved_results():
    rows = [["gpu", "seq_len", "notes"], ["A", "=2*1024"], ["B", "=1+1"], ["C", 8, "=A1"]]
    table = read(workbook(rows, replace=(b"<f>2*1024</f>", b"<f>2*1024</f><v>2048</v>")))
    assert [row.get("seq_len") for row in table.rows] == [2048, None, 8]
    assert [bool(error) for error in table.errors] == [False, True, False]
    assert all(fact in table.errors[1] for fact in ("Row 3", "'seq_len'", "formula '=1+1'", "no saved result"))


def test_merged_cells_and_other_sheets():
    def edit(book):
        book.active.merge_cells("A2:A3")
        book.create_sheet("Cover", 0).append(["Our runs"])
        book.create_sheet("April").append(["gpu", "nodes"])

    table = read(workbook([["gpu", "p2p"], [4090, True], [None, False], [None, "no"]], edit))
    assert table.rows == [{"gpu": "4090", "p2p": "True"}, {"gpu": "4090", "p2p": "False"}, {"p2p": "no"}]
    assert [warning[:25] for warning in table.warnings] == ["Sheet 'April' is not read"]


REFUSED = {
    "no header row": lambda: "a,b\n1,2\n",
    "known column": lambda: "",
    "no rows": lambda: "gpu,nodes\n",
    "row 2: a quote": lambda: 'gpu,notes\nA,"24 inch\nB,fine\nC,"a, b"\n',
    "never closed": lambda: 'gpu,notes\nA,"24 inch\nB,fine\n',
    "500,000 rows": lambda: "gpu\n" + "a\n" * 500_001,
    "500 columns": lambda: "gpu" + ",a" * 500 + "\n1\n",
    "20,000,000 cells": lambda: "gpu" + ",a" * 400 + "\n1" * 60_000,
    "unpacks to": lambda: workbook([["gpu"], ["a"]], replace=(b"<sheetData>", b"<sheetData>" + b" " * 20_000_000)),
    "damaged": lambda: FORMS["xlsx"][:900],
    "old .xls": lambda: b"\xd0\xcf\x11\xe0\0\0",
    "cannot read a int": lambda: 3,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    with pytest.raises(InputError, match=f"^runs.*{message}"):
        read(REFUSED[message](), name="runs")


def test_many_rows():
    table = read("seq_len;bus_gb_s\n" + "".join(f"{row};{row},5\n" for row in range(20_000)))
    assert table.rows == [{"seq_len": row, "bus_gb_s": row + 0.5} for row in range(20_000)]


def test_written_text_never_runs_as_a_formula():
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r=1", "-2.5", "-2,5", "a=b", None]
    frame = pd.DataFrame({"=x": texts, "n": [-1.5] * 10 + [np.nan], "k": pd.array([-3] * 10 + [None], dtype="Int64")})
    header, *rows = csv.reader(io.StringIO(write_csv(frame)))
    assert header == ["'=x", "n", "k"]
    assert [row[0] for row in rows] == ["'" + text.replace("\r", "\n") for text in texts[:7]] + [*texts[7:10], ""]
    assert (rows[0][1:], rows[-1][1:]) == (["-1.5", "-3"], ["", ""])


@FUZZ
@given(
    st.lists(st.tuples(st.integers(0, 10**12), st.integers(0, 10**9)), min_size=1, max_size=5),
    st.sampled_from([",", ";", "\t"]),
    st.sampled_from([(",", "."), (".", ","), (" ", ","), ("'", "."), ("", "."), ("", ",")]),
    st.sampled_from([1, 2, 3, 4]),
)
def test_a_number_is_read_right_or_reported(values, separator, marks, decimals):
    local = str.maketrans({",": marks[0], ".": marks[1]})
    rows = [{"params": count, "bus_gb_s": digits / 10**decimals} for count, digits in values]
    lines = [f'"{row["params"]:,}"|"{row["bus_gb_s"]:,.{decimals}f}"'.translate(local) for row in rows]
    table = read("\n".join(["params|bus_gb_s", *lines]).replace("|", separator))
    assert all(error or got == row for error, got, row in zip(table.errors, table.rows, rows, strict=True))
    assert decimals == 3 or separator + marks[0] == ",." or not any(table.errors)


def reads_or_refuses(data):
    try:
        table = read(data)
    except InputError as refusal:
        return len(str(refusal).splitlines()) == 1
    written = list(csv.reader(io.StringIO(write_csv(pd.DataFrame(table.given, dtype=object)))))
    return len(table.rows) == len(table.errors) == len(table.row_numbers) == len(written) - 1


@FUZZ
@given(
    st.lists(st.sampled_from([*HEADER, *',,;\t|\n\n\r"" .-=#e', "1", "024", "sep=", "\u00b2"]) | st.text(max_size=2))
)
def test_any_text_gives_a_table_or_a_refusal(pieces):
    assert reads_or_refuses("".join(pieces))
    assert reads_or_refuses(CLEAN + "".join(pieces))


@FUZZ
@given(st.sampled_from([form for form in FORMS.values() if isinstance(form, bytes)]), st.floats(0, 1), st.binary())
def test_a_damaged_file_gives_a_table_or_a_refusal(data, where, noise):
    at = int(where * len(data))
    assert reads_or_refuses(data[:at] + noise + data[at + len(noise) :])
