"""A folder gives the rows that its writer would read, or a refusal; on disk, and behind a URL."""

import json
import os
import pickle
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import aiotensor as at
from tests.files import servers
from tests.tables.batches import rows
from tests.tables.sample_table import write_arrow


@pytest.fixture
def web(monkeypatch):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    with servers.WebServer() as server:
        yield server


@pytest.fixture
def root(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def contents(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.fixture(params=["path", "s3"])
def table_at(request, root):
    """Opens what follows `root`, as it is at the call."""
    if request.param == "path":
        return lambda rest="", columns=None: at.Table(f"{root}{rest}", columns)
    pytest.importorskip("obstore")
    web = request.getfixturevalue("web")

    def open_table(rest="", columns=None):
        web.files = {f"/{servers.BUCKET}/data/{name}": data for name, data in contents(root).items()}
        options = servers.s3_options(web.server_port, **servers.RETRIES)
        return at.Table(f"s3://{servers.BUCKET}/data{rest}", columns, storage_options=options)

    return open_table


def write(root, *names):
    """A file for each name, whose one row has its place among them."""
    for number, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"x": [number]}), root / name)


def test_every_table_under_a_folder_counts_in_the_order_of_its_numbers(cpu, root, table_at):
    tables = ["000000_0", "2024/a.parquet", "b.parquet.gzip", "part.2.parquet.gz", "part.10.parquet"]
    write(root, *tables, "_temporary/0/a.parquet", ".a.parquet", "_metadata")
    for name in ("README.md", "LICENSE", "log.jsonl"):
        (root / name).write_text("{}")
    assert rows(cpu, table_at()) == rows(cpu, table_at("/")) == {"x": [0, 1, 2, 3, 4]}


@pytest.mark.parametrize("pattern", ["/*.parquet", "/**/*.parquet", "/**"])
def test_a_glob_takes_the_folders_that_it_matches_once(cpu, root, table_at, pattern):
    write(root, "a.parquet", "b.parquet/more/part-0.parquet", "b.parquet/part-0.parquet")
    assert rows(cpu, table_at(pattern)) == {"x": [0, 1, 2]}


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_partitions_are_columns(cpu, root, table_at, writer):
    values = {"x": [0.5, 1.5, 2.5], "_year": [9, 10, 10], "the city": [None, "a/b=ü", "test"]}
    if writer == "pandas":
        pd.DataFrame(values).to_parquet(root, partition_cols=["_year", "the city"])
    else:
        frame = pytest.importorskip("polars").DataFrame(values)
        frame.write_parquet(root, partition_by=["_year", "the city"])
    assert rows(cpu, pickle.loads(pickle.dumps(table_at()))) == values
    assert rows(cpu, table_at("", ["_year"])) == {"_year": [9, 10, 10]}


def test_partitions_that_are_one_number_stay_text(cpu, root, table_at):
    write(root, "k=007/a.parquet", "k=7/a.parquet")
    assert rows(cpu, table_at())["k"] == ["007", "7"]


def test_a_saved_dataset_is_the_files_that_its_state_lists(cpu, root, table_at):
    for number, name in enumerate(["data-00000-of-00002", "data-00000-of-00001", "cache-1f"]):
        write_arrow(root / f"{name}.arrow", pa.table({"x": [number]}), "stream")
    (root / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    assert rows(cpu, table_at()) == {"x": [1]}
    (root / "data-00000-of-00001.arrow").unlink()
    with pytest.raises(FileNotFoundError, match="data-00000-of-00001.arrow"):
        table_at()


@pytest.mark.parametrize(
    "names",
    [
        ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet"),
        ("train_sft-00000-of-00001.parquet", "train_gen-00000-of-00001.parquet"),
        ("train-00000-of-00001.parquet", "train-00000-of-00002.parquet"),
        ("train/0.parquet", "validation/0.parquet"),
        ("reviews.parquet", "reviews_Test.parquet"),
    ],
    ids=" ".join,
)
def test_splits_are_joined_only_by_a_glob(cpu, root, table_at, names):
    write(root, *names)
    with pytest.raises(ValueError, match="several splits") as caught:
        table_at()
    assert all(name in str(caught.value) for name in names)
    assert sorted(rows(cpu, table_at("/*")["x"])) == [0, 1]


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("_spark_metadata/0", "Spark stream"),
    ],
)
def test_a_table_that_only_its_log_describes_is_refused(root, table_at, log, kind):
    write(root, "day=1/a.parquet", "day=1/b.parquet", log)
    for rest in ("", "/**/*.parquet")[: 1 + (kind == "Delta")]:
        with pytest.raises(ValueError, match=f"{kind}.*deleted"):
            table_at(rest)


def test_a_folder_of_json_lines_is_a_table_and_one_of_text_is_not(cpu, root, table_at):
    (root / "notes.txt").write_text("notes")
    with pytest.raises(ValueError, match="no Parquet, Arrow or JSON Lines file"):
        table_at()
    for number, text in enumerate(["", '{"x": 1}\n', '{"x": 2.5, "y": "b"}\n']):  # as Spark writes them
        (root / f"part-{number}.json").write_text(text)
    assert rows(cpu, table_at()) == {"x": [1, 2.5], "y": [None, "b"]}


@pytest.mark.parametrize("sends_tags", [True, False])
def test_a_download_is_kept_until_the_object_changes(cpu, root, web, cache_home, monkeypatch, sends_tags):
    send = servers.Handler.send_header
    monkeypatch.setattr(
        servers.Handler, "send_header", lambda *line: line[1] == "Last-Modified" or send(*line)
    )
    write(root, "0.parquet", "1.parquet")
    web.files, web.sends_tags = {f"/{name}": data for name, data in contents(root).items()}, sends_tags
    assert rows(cpu, at.Table(web.url + "/{0..1}.parquet")) == {"x": [0, 1]}
    web.sent.clear()
    assert rows(cpu, at.Table(web.url + "/{0..1}.parquet", cache_limit=0)) == {"x": [0, 1]}
    assert (sum(web.sent) < 10) == sends_tags
    web.files["/0.parquet"] = web.files["/1.parquet"]
    assert rows(cpu, at.Table([web.url + "/0.parquet"])) == {"x": [1]}
    assert len(list(cache_home.rglob("*.entry"))) == 4  # a download and a plain copy of each


def test_errors_name_the_url_without_its_secret(web):
    web.files = {"/a.parquet": b"PAR1 and no more", "/a.jsonl": b"{}\n{"}
    for name, kind in ("a.parquet", at.FormatError), ("a.jsonl", at.FormatError), ("b.pq", FileNotFoundError):
        with pytest.raises(kind) as caught:
            at.Table(f"{web.url}/{name}?signature=dummy")
        servers.assert_tells_no_secret(caught.value, f"{web.url}/{name}")
    with pytest.raises(ValueError, match="cannot list.*Name the files"):
        at.Table(f"{web.url}/data/")


@pytest.mark.slowest
@pytest.mark.parametrize("device", ["cpu"])
def test_a_partitioned_folder_on_a_real_s3_server(cpu, root, tmp_path):
    if shutil.which("weed") is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS's `weed` is not on PATH")
    from obstore.store import S3Store

    values = {"x": [0.5, 1.5], "city": ["a b", "bü"]}
    pd.DataFrame(values).to_parquet(root, partition_cols=["city"])
    with servers.s3_server(tmp_path) as port:
        options = servers.s3_options(port)
        store = S3Store(servers.BUCKET, client_options={"allow_http": True}, **options)
        for name, data in contents(root).items():
            store.put(f"data/{name}", data)
        for rest in ("data", "data/", "d*"):
            assert rows(cpu, at.Table(f"s3://{servers.BUCKET}/{rest}", storage_options=options)) == values
