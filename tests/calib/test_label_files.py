import numpy as np
import pytest

from calib import DataError, DataOptions, InputSpec, open_dataset

FILES = ("a.npy", "b.npy", "c.npy")


def labels_of(folder, table=None, files=FILES):
    for name in files:
        (folder / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(folder / "data" / name, np.zeros(2))
    path = None
    if isinstance(table, np.ndarray):
        np.save(path := folder / "data/classes.npy", table)
    elif table is not None:
        (path := folder / "labels.csv").write_bytes(table.encode() if isinstance(table, str) else table)
    dataset = open_dataset(folder / "data", [InputSpec("x", np.dtype("f"), (1, 2))], DataOptions(labels=path))
    return [batch.labels.item() for batch in dataset]


@pytest.mark.parametrize(
    "table",
    [
        "file,label\nc.npy,0\na.npy,2\nb.npy,1\n",
        "c.npy,0\na.npy,2\nb.npy,1",
        "\ufeffFile;Class\r\nC.NPY;0\r\n;\r\n\r\na.npy;2,0\r\nb.npy;1\r\n",
        "Labels\nExported on 1 May, 2024\n\nfile\tlabel\nc.npy\t0\na.npy\t2\nb.npy\t1\n",
        "My photos,\nimage,answer\nc.npy,0\na.npy,2.0\nb.npy,1.00E+00\nother.npy,9\n",
        '"","label","path"\n"0", "0","C:\\data\\c.npy"\n"1","2","./a.npy"\n"2","1","data/b.npy"\n',
        "sep=;\nid;label\nc;0\na;2\nb;1\n",
        "file,class\nc.npy,ant\na.npy,target\nb.npy,bee\n",
        "c.npy,ant\na.npy,target\nb.npy,bee\n",
        "label\n2\n1\n0\n",
        "2\n1\n0\n",
        np.array([2, 1, 0]),
        np.eye(3)[::-1],
    ],
)
def test_labels_as_people_save_them(tmp_path, table):
    assert labels_of(tmp_path, table) == [2, 1, 0]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("file,label\na.npy,1\nb.npy,2\n", r"no label for .*c\.npy"),
        ("file,label\na.npy,1\nb.npy,n/a\nc.npy,2\n", "line 3: 'n/a' is not a class"),
        ("file,label\na.npy,1\nb.npy,\nc.npy,2\n", "line 3: '' is not a class"),
        ("file;label\na.npy;1\nb.npy;1,000\nc.npy;2\n", "line 3: '1,000' is not a class"),
        ("a.npy,1\nb.npy,1\nc.npy,2\na.npy,0\n", "different classes"),
        ("a.npy,cat\nb.npy,dog\nc.npy,Cat\n", "line 3: 'Cat' is spelled 'cat'"),
        ("a.npy,1,5\nb.npy,1,6\nc.npy,2,7\n", "which column"),
        ("x.npy,1\ny.npy,1\nz.npy,2\n", "names none of the samples"),
        ("a.npy,1\n".encode("utf-16"), "UTF-8"),
        ("", "no labels"),
        (np.arange(4), "4 labels for 3 samples"),
        (np.array([0.5, 1, 2]), "whole"),
    ],
)
def test_doubtful_labels_are_refused_with_the_cause(tmp_path, table, cause):
    with pytest.raises(DataError, match=cause):
        labels_of(tmp_path, table)


@pytest.mark.parametrize("table", ["id,label\n2,7\n1,8\n", "row,file,label\n1,2.npy,7\n2,1.npy,8\n"])
def test_numbered_files_are_matched_by_name_and_not_by_order(tmp_path, table):
    assert labels_of(tmp_path, table, ["1.npy", "2.npy"]) == [8, 7]


def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path):
    files = ["x/a.npy", "y/a.npy"]
    assert labels_of(tmp_path, "y/a.npy,5\nx/a.npy,6\n", files) == [6, 5]
    with pytest.raises(DataError, match="write the path"):
        labels_of(tmp_path, "a.npy,5\n", files)


@pytest.mark.parametrize(("folders", "classes"), [(("cat", "dog"), [0, 1]), (("2", "10"), [2, 10])])
def test_a_folder_for_each_class(tmp_path, folders, classes):
    assert labels_of(tmp_path, files=[f"{folder}/a.npy" for folder in folders]) == classes
