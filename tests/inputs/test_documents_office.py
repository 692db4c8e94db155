import datetime
import io
import sys
import zipfile

import docx
import openpyxl
import pptx
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.comments import Comment
from openpyxl.styles import Font
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from rlmenv.inputs.documents import reader_for
from tests.inputs.packing import zipped

SCHEMAS = "http://schemas.openxmlformats.org"
LINK = f"{SCHEMAS}/officeDocument/2006/relationships"


def saved(document):
    document.save(buffer := io.BytesIO())
    return buffer.getvalue()


def edited(data, part, old, new):
    archive = zipfile.ZipFile(io.BytesIO(data))
    parts = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in parts[part]
    return zipped(parts | {part: parts[part].replace(old.encode(), new.encode())})


def word(body, **others):
    """A Word file with this body. Each other argument is the content of the part that has its name."""

    def links(targets):
        each = (f'<Relationship Id="{kind}" Type="{LINK}/{kind}" Target="{path}"/>' for kind, path in targets.items())
        return f'<Relationships xmlns="{SCHEMAS}/package/2006/relationships">{"".join(each)}</Relationships>'

    spaces = f'xmlns="{SCHEMAS}/wordprocessingml/2006/main"'
    types = f'<Types xmlns="{SCHEMAS}/package/2006/content-types"><Default Extension="xml" ContentType="a/b"/></Types>'
    parts = {"document": f"<body>{body}</body>", **others}
    return zipped(
        {"[Content_Types].xml": types, "_rels/.rels": links({"officeDocument": "word/document.xml"})}
        | {"word/_rels/document.xml.rels": links({name: f"{name}.xml" for name in others})}
        | {f"word/{name}.xml": f"<{name} {spaces}>{content}</{name}>" for name, content in parts.items()}
    )


def run(text, look=""):
    return f'<r><rPr>{look}</rPr><t xml:space="preserve">{text}</t></r>'


def paragraph(text, settings=""):
    return f"<p><pPr>{settings}</pPr>{run(text)}</p>"


@pytest.fixture
def read(load):
    """Read a file from a pipe, so that only its content says what it is."""
    return lambda data, **options: load(io.BytesIO(data), **options)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (f"<del><r><delText>4</delText></r></del><ins>{run(2)}{run(5)}</ins>", "7~~4~~[inserted: 25]"),
        (run(4, "<strike/>") + run(2, '<strike val="0"/>') + run(9, "<vanish/>"), "7~~4~~2[hidden: 9]"),
        (run(1, '<rStyle val="Mark"/>') + run(2, '<position val="-6"/>'), "7^{1}_{2}"),
        ('<r><rPr><rStyle val="Mark"/></rPr><footnoteReference id="5"/></r>', "7 [footnote 1: In 2023.]"),
        ('<r><commentReference id="5"/></r>', "7 [comment by Bo: Check.]"),
        (f"<sdt><sdtPr><showingPlcHdr/></sdtPr><sdtContent>{run('Date')}</sdtContent></sdt>", "7[placeholder: Date]"),
        (f"<r><instrText>HYPERLINK u</instrText><tab/></r><hyperlink>{run('here')}</hyperlink>", "7\there"),
        ("<r><fldChar><ffData><checkBox><default val='0'/><checked/></checkBox></ffData></fldChar></r>", "7☒"),
        (f"<oMath><f><num>{run(1)}</num><den>{run(2)}</den></f></oMath>", "7(1)/(2)"),
        (
            f"<r><AlternateContent>{f'<Choice><txbxContent>{paragraph(8)}</txbxContent></Choice>' * 2}"
            "</AlternateContent></r>",
            "7 [text box: 8]",
        ),
    ],
)
def test_nothing_in_a_word_paragraph_is_joined_to_a_number(read, content, text):
    data = word(
        f"<p>{run(7)}{content}</p>",
        styles='<style styleId="Mark"><basedOn val="Up"/></style>'
        '<style styleId="Up"><basedOn val="Mark"/><rPr><vertAlign val="superscript"/></rPr></style>',
        footnotes=f'<footnote id="5">{paragraph("In 2023.")}</footnote>',
        comments=f'<comment id="5" author="Bo">{paragraph("Check.")}</comment>',
    )
    assert read(data) == f"{text}\n"


def test_clauses_have_the_numbers_that_word_shows(read):
    forms = [(4, "decimal", "%1."), (1, "lowerLetter", "%1(%2)"), (9, "upperRoman", "%3"), (1, "bullet", "o")]
    levels = "".join(
        f'<lvl ilvl="{level}"><start val="{start}"/><numFmt val="{form}"/><lvlText val="{label}"/></lvl>'
        for level, (start, form, label) in enumerate(forms)
    )
    scheme = '<abstractNumId val="0"/>'
    numbering = (
        f'<abstractNum abstractNumId="0">{levels}</abstractNum><num numId="1">{scheme}</num>'
        f'<num numId="2">{scheme}<lvlOverride ilvl="0"><startOverride val="1"/></lvlOverride></num>'
    )
    items = [(1, 0), (1, 1), (1, 1), (1, 2), (1, 3), (1, 0), (1, 1), (2, 0), (2, 0), (0, 0)]
    body = "".join(
        paragraph("x", f'<numPr><ilvl val="{level}"/><numId val="{name}"/></numPr>') for name, level in items
    )
    labels = [line.removesuffix("x").strip() for line in read(word(body, numbering=numbering)).splitlines() if line]
    assert labels == ["4.", "4(a)", "4(b)", "IX", "-", "5.", "5(a)", "1.", "2.", ""]


def test_a_word_document_keeps_its_headers_headings_and_columns(read):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Draft"
    document.add_heading("Sales", 2)
    document.add_paragraph("First", "List Number")
    table = document.add_table(3, 3)
    table.cell(0, 0).merge(table.cell(0, 1)).text = "Place"
    table.cell(1, 0).merge(table.cell(2, 0)).text = "North"
    table.cell(2, 1).text, table.cell(2, 2).text = "York", "7"
    assert read(saved(document)) == (
        "[header: Draft]\n\n## Sales\n\n1. First\n\nPlace | [merged] |\nNorth | |\nNorth | York | 7\n"
    )


def workbook(**cells):
    book = openpyxl.Workbook()
    book.active.title = "Sales 24"
    for place, value in cells.items():
        book.active[place] = value
    return book


def test_a_number_keeps_the_meaning_of_its_format(read):
    cases = [
        ("007", "@", "007"),
        (501, "00000", "00501"),
        (12345678, r"000\-00\-0000", "012-34-5678"),
        (612345678, '0#" "##" "##" "##" "##', "06 12 34 56 78"),
        (5.5, 'General" kg"', "5.5 kg"),
        (42, '"INV-"0000', "INV-0042"),
        (0.07, "0%", "7%"),
        (0.1 + 0.2, "General", "0.3"),
        (1234.567, "#,##0.00", "1234.567"),
        (5, "#,##0.00 [$€-407]", "5 €"),
        (-5, '_("R$"* #,##0_);_("R$"* \\(#,##0\\)', "-5 R$"),
        (5000, '#,##0,"k"', "5000"),
        (0, '"Yes";;"No"', "0"),
        (datetime.date(2024, 2, 1), "dd/mm/yy", "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 30), "[$-409]m/d/yy h:mm", "2024-02-01 09:30:00"),
        (1.5, "[h]:mm", "36:00:00"),
        (103.68 / 86400, "[mm]:ss.0", "0:01:43.680000"),
        (1.25, "h:mm", "30:00:00"),
        (0.25, "h:mm", "06:00:00"),
        (45000.25, "h:mm", "2023-03-15 06:00:00"),
        (1e12, "dd/mm/yy", "1000000000000"),
        (False, "General", "FALSE"),
        (3, ";;;", "[hidden: 3]"),
        (3, ";;", "[hidden: 3]"),
    ]
    book = workbook()
    for row, (value, number_format, _) in enumerate(cases, start=1):
        book.active.cell(row, 1, value).number_format = number_format
    assert read(saved(book)).splitlines() == ["[sheet Sales 24]", *(text for *_, text in cases)]


def test_a_sheet_keeps_its_blanks_merges_and_what_is_hidden(read):
    price = CellRichText(TextBlock(InlineFont(strike=True), "40"), "25")
    book = workbook(A1="North", C1=1, D1=9, B2=price, C2=2, A4="old", B4=3)
    sheet = book.active
    sheet.merge_cells("A1:A2")
    sheet.row_dimensions[4].hidden = sheet.column_dimensions["D"].hidden = True
    sheet["C1"].comment, sheet["C2"].font = Comment("Check", "Bo"), Font(strike=True)
    book.create_sheet("Old").sheet_state = "hidden"
    assert read(saved(book)) == (
        "[sheet Sales 24]\nNorth | | 1 [comment: Check] | [hidden: 9]\nNorth | ~~40~~25 | ~~2~~ |\n| | |\n"
        "[hidden: old] | [hidden: 3] | |\n\n[sheet Old]\n[hidden sheet]\n"
    )


@pytest.mark.parametrize(
    ("stored", "text"), [("", "[not calculated: =A1*2]"), ("<v>0</v>", "[not calculated: =A1*2]"), ("<v>4</v>", "4")]
)
def test_a_formula_gives_its_stored_value_or_says_that_it_has_none(read, notices, stored, text):
    data = edited(saved(workbook(A1=2, B1="=A1*2")), "xl/worksheets/sheet1.xml", "</f>", f"</f>{stored}")
    assert read(data) == f"[sheet Sales 24]\n2 | {text}\n"
    assert len(notices) == (text != "4")


def test_a_far_cell_and_a_huge_merge_stay_small(read):
    merge = '</sheetData><mergeCells><mergeCell ref="A1:XFC1048575"/></mergeCells>'
    data = edited(saved(workbook(A1="a", XFD1048576="z")), "xl/worksheets/sheet1.xml", "</sheetData>", merge)
    assert read(data) == "[sheet Sales 24]\na | [merged] |\n[1,048,574 empty rows]\n| | z\n"


def test_slides_give_their_notes_tables_groups_and_charts(read):
    deck = pptx.Presentation()
    first, second = (deck.slides.add_slide(deck.slide_layouts[layout]) for layout in (1, 6))
    first.shapes.title.text, first.placeholders[1].text = "Plan", "Price "
    for text, look in [("40", {"strike": "sngStrike"}), ("25", {}), ("1", {"baseline": "30000"})]:
        piece = first.placeholders[1].text_frame.paragraphs[0].add_run()
        piece.text = text
        piece.font._element.attrib.update(look)
    first.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grouped"
    first.notes_slide.notes_text_frame.text = "Say this"
    second.element.set("show", "0")
    table = second.shapes.add_table(2, 2, 0, 0, 9, 9).table
    table.cell(0, 0).merge(table.cell(1, 0))
    table.cell(0, 0).text, table.cell(1, 1).text = "North", "7"
    chart = CategoryChartData()
    chart.categories = ["Q1", "Q2"]
    chart.add_series("Sales", (1, 2.5))
    second.shapes.add_chart(XL_CHART_TYPE.LINE, 0, 0, 9, 9, chart)
    assert read(saved(deck)) == (
        "[slide 1]\n# Plan\n\nPrice ~~40~~25^{1}\n\nGrouped\n\n[notes: Say this]\n\n"
        "[slide 2]\n[hidden slide]\nNorth |\nNorth | 7\n\n[chart]\n| Q1 | Q2\nSales | 1 | 2.5\n"
    )


def test_a_chart_keeps_its_dates_percentages_and_levels(read):
    months, halves = CategoryChartData(number_format="0%"), CategoryChartData()
    months.categories = [datetime.date(2024, 1, 1), datetime.date(2024, 2, 1)]
    months.add_series("Share", (0.075, None))
    for year in map(halves.add_category, ("2023", "2024")):
        year.add_sub_category("H1")
        year.add_sub_category("H2")
    halves.add_series("Sales", (1, 2, 3, 4))
    deck = pptx.Presentation()
    shapes = deck.slides.add_slide(deck.slide_layouts[6]).shapes
    for chart in (months, halves):
        shapes.add_chart(XL_CHART_TYPE.LINE, 0, 0, 9, 9, chart)
    assert read(saved(deck)) == (
        "[slide 1]\n[chart]\n| 2024-01-01 | 2024-02-01\nShare | 7.5% |\n\n"
        "[chart]\n| 2023 | | 2024 |\n| H1 | H2 | H1 | H2\nSales | 1 | 2 | 3 | 4\n"
    )


def test_pictures_and_objects_leave_a_mark_but_pictures_alone_are_no_text(read, refusal):
    Image.new("RGB", (1, 1)).save(picture := io.BytesIO(), "PNG")
    document, deck = docx.Document(), pptx.Presentation()
    document.sections[0].header.paragraphs[0].add_run().add_picture(picture)
    document.add_picture(picture)
    shapes = deck.slides.add_slide(deck.slide_layouts[6]).shapes
    shapes.add_picture(picture, 0, 0).element.nvPicPr.cNvPr.set("descr", "")
    assert all("with no text" in refusal(io.BytesIO(saved(each))) for each in (document, deck))

    document.add_paragraph("Sales")
    shapes.add_ole_object(io.BytesIO(b"x"), "Excel.Sheet.12", 0, 0, 9, 9)
    assert read(saved(document)) == "[image]\n\nSales\n"
    assert read(saved(deck)) == "[slide 1]\n[image]\n\n[embedded object: Excel.Sheet.12]\n"
    old = '<p><r><pict><imagedata/></pict><object><imagedata/><OLEObject ProgID="Equation.3"/></object></r></p>'
    assert read(word(old)) == "[image] [embedded object: Equation.3]\n"


def test_the_limit_holds_after_unpacking_and_after_conversion(write, refusal):
    wide = workbook()
    for number in range(1, 301):
        wide.active.cell(number, number, 1)
    write({"a.docx": word(paragraph("x" * 200_000)), "b.xlsx": saved(wide)})
    assert "once unpacked" in refusal("a.docx", max_bytes=100_000)
    assert "once converted to text" in refusal("b.xlsx", max_bytes=100_000)


OLD = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(512)


@pytest.mark.parametrize(
    ("name", "data", "advice"),
    [
        ("a.xls", OLD, "Save it as an ordinary .docx, .xlsx"),
        ("a.odt", zipped({"mimetype": "a"}), "Save it as an ordinary .docx"),
        ("a.msg", OLD + "__substg1.0_".encode("utf-16-le"), "Save it as .eml"),
        ("a.xlsx", OLD + "EncryptedPackage".encode("utf-16-le"), "without the password"),
        ("a.docx", word(paragraph("Hi"))[:-40], "is a damaged Microsoft Office file"),
        ("a.docx", word("<p>"), "is a damaged Word document"),
        ("a.docx", word("<p/>"), "with no text"),
    ],
    ids=["old", "open-document", "outlook", "password", "truncated", "malformed", "blank"],
)
def test_an_unreadable_office_file_gets_its_cause_and_fix(write, refusal, name, data, advice):
    write({name: data})
    assert advice in refusal(name)


def test_only_the_content_makes_a_file_a_document():
    assert reader_for(b"a\tb\n", ".xls") is reader_for(OLD, ".db") is None
    assert reader_for(zipped({"notes/a.txt": "a", "word/a.xml": "b"}), "") is None


def test_a_missing_extra_gives_its_install_command(write, refusal, monkeypatch):
    write({"a.docx": word(paragraph("Hi"))})
    monkeypatch.delitem(sys.modules, "rlmenv.inputs.documents.word", raising=False)
    monkeypatch.setitem(sys.modules, "docx.oxml", None)
    assert 'needs python-docx. Run `pip install ".[office]"`' in refusal("a.docx")
