"""merge_root.py <file for the reason of a refusal> <output> <input>...

Merges ROOT files with hadd, or without it with uproot. This is a program of its own, for the user's Python.

hadd exits with 0 after it has dropped branches or objects, or has rebinned histograms. So the inputs are
compared with each other first, and the output with them afterwards.
"""

import hashlib
import importlib.util
import inspect
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Sequence, Tuple

TREE = re.compile(r"(TTree|TNtupleD?|ROOT::(Experimental::)?RNTuple)\Z")
HISTOGRAM = re.compile(r"(TH[123][CSILFD]|TProfile([23]D)?)\Z")
ADDED_BY_HADD = re.compile(r"(TEfficiency|TGraph(Errors|AsymmErrors)?|TParameter<.*>|THn(Sparse)?T<.*>)\Z")
CONSTANT = re.compile(r"(TObjString|TNamed|TMacro|string)\Z")
"""Such an object is kept once, if it is the same in all files."""
DIRECTORY = re.compile(r"TDirectory(File)?\Z")
STEP = "50 MB"


class Unfaithful(Exception):
    """The text says why the merged file would not hold what the inputs hold."""


class Item(NamedTuple):
    """An object in a file."""

    kind: str
    entries: float = 0
    shape: Dict[str, str] = {}
    """What must be equal in all files: a tree's branches, a histogram's axes, or a constant's bytes."""
    squares: float = 0
    """A profile's sum of squared weights. hadd drops them if one file's profile has no weights."""


Contents = Dict[str, Item]


def merge(output: str, inputs: Sequence[str]) -> None:
    for name in inputs:
        with open(name, "rb") as file:
            if file.read(5) != b"root\0":
                raise Unfaithful(f"{name} is not a ROOT file")
    if len(inputs) == 1:
        shutil.copyfile(inputs[0], output)
        return
    hadd = shutil.which("hadd")
    describe = _describer(hadd)
    expected = _sum_of(inputs, describe(inputs))
    if hadd:
        _merge_with_hadd(hadd, output, inputs)
    else:
        _merge_with_uproot(output, inputs, expected)
    [found] = describe([output])
    for path, item in expected.items():
        made = found.get(path)
        why = "is missing" if made is None else _difference(item, made)
        if made and not why and not math.isclose(made.entries, item.entries, rel_tol=1e-12):
            why = f"has {made.entries:.0f} entries in place of {item.entries:.0f}"
        if made and not why and not math.isclose(made.squares, item.squares):
            why = "has lost its weights. Call Sumw2() on it in every job"
        if why:
            raise Unfaithful(f"in the file that {'hadd' if hadd else 'uproot'} made, {path} {why}")
    print(f"Merged {len(inputs)} files, and checked {len(expected)} object(s).")


def _describer(hadd: Optional[str]) -> Callable[[Sequence[str]], List[Contents]]:
    if importlib.util.find_spec("uproot"):
        return lambda names: [_contents_by_uproot(name) for name in names]
    root = hadd and shutil.which("root", path=os.path.dirname(os.path.realpath(hadd)))
    if not root:
        raise Unfaithful("the node has no ROOT, and the job's Python has no uproot")
    return lambda names: _contents_by_root(str(root), names)


def _sum_of(names: Sequence[str], each: Sequence[Contents]) -> Contents:
    """Return what the merged file must hold. An object need not be in every file."""
    first: Dict[str, str] = {}
    total: Contents = {}
    for name, contents in zip(names, each):
        if "branch EventAuxiliary" in contents.get("Events", Item("")).shape:
            raise Unfaithful(f"{name} is an EDM file, which only cmsRun can merge")
        for path, item in contents.items():
            if not any(k.match(item.kind) for k in (TREE, HISTOGRAM, ADDED_BY_HADD, CONSTANT, DIRECTORY)):
                raise Unfaithful(f"{path} in {name} is a {item.kind}, and such objects cannot be added up")
            earlier = total.get(path, item._replace(entries=0, squares=0))
            why = _difference(earlier, item)
            if why:
                raise Unfaithful(f"compared with {first[path]}, {path} in {name} {why}")
            first.setdefault(path, name)
            total[path] = item._replace(
                entries=earlier.entries + item.entries, squares=earlier.squares + item.squares
            )
    return total


def _difference(one: Item, other: Item) -> str:
    if one.kind != other.kind:
        return f"is a {other.kind} and no {one.kind}"
    parts = sorted(
        part for part in {*one.shape, *other.shape} if one.shape.get(part) != other.shape.get(part)
    )
    more = f" and {len(parts) - 3} more" if len(parts) > 3 else ""
    return f"differs in {', '.join(parts[:3])}{more}" if parts else ""


def _merge_with_hadd(hadd: str, output: str, inputs: Sequence[str]) -> None:
    status, said = _run([hadd, "-ff", output, *inputs])  # -ff keeps the first file's compression
    print(said)
    # Branches of a class without a dictionary are copied as they are, and constants need no merging.
    complaints = re.findall(r"(?m)^(?:\w*Error|Fatal|Warning) in <.*", said)
    harmless = re.compile(r"Warning in <TClass::Init>|.*Cannot merge object type")
    serious = [line for line in complaints if not harmless.match(line)]
    if status or serious:
        raise Unfaithful(f"hadd says: {serious[0].rstrip('.')}" if serious else f"hadd ended with {status}")


def _run(command: Sequence[str], **variables: str) -> Tuple[int, str]:
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env={**os.environ, **variables}
    )
    return done.returncode, done.stdout.decode(errors="replace")


_MACRO = r"""
FILE *out;
void part(TString name, TString value) { fprintf(out, "part\t%s\t%s\n", name.Data(), value.Data()); }
void axes(const TH1 *histogram) {
  const TAxis *all[] = {histogram->GetXaxis(), histogram->GetYaxis(), histogram->GetZaxis()};
  for (int n = 0; n < 3; n++) {
    TString bins;
    for (int i = 1; i <= all[n]->GetNbins() + 1; i++)
      bins += TString::Format("%.17g %s,", all[n]->GetBinLowEdge(i), all[n]->GetBinLabel(i));
    part(TString::Format("the bins of its %c axis", "xyz"[n]), bins.MD5());
  }
}
template <class Profile> double squares(TObject *object) {
  double sum = 0;
  if (auto profile = dynamic_cast<Profile *>(object))
    for (int i = 0; i < profile->GetNcells(); i++)
      sum += profile->GetBinSumw2()->GetSize() ? profile->GetBinSumw2()->At(i) : profile->GetBinEntries(i);
  return sum;
}
void walk(TDirectory *directory, TString above) {
  for (TObject *listed : *directory->GetListOfKeys()) {
    TKey *key = (TKey *)listed;
    if (key != directory->GetKey(key->GetName())) continue;
    TClass *kind = TClass::GetClass(key->GetClassName());
    TObject *object = kind && kind->IsTObject() ? key->ReadObj() : nullptr;
    TTree *tree = dynamic_cast<TTree *>(object);
    TH1 *histogram = dynamic_cast<TH1 *>(object);
    double entries = tree ? tree->GetEntries() : histogram ? histogram->GetEntries() : 0;
    fprintf(out, "item\t%s%s\t%s\t%.17g\t%.17g\n", above.Data(), key->GetName(), key->GetClassName(), entries,
            squares<TProfile>(object) + squares<TProfile2D>(object) + squares<TProfile3D>(object));
    if (auto below = dynamic_cast<TDirectory *>(object)) {
      walk(below, above + key->GetName() + "/");
      continue;
    }
    if (tree) {
      for (TObject *one : *tree->GetListOfLeaves()) {
        TLeaf *leaf = (TLeaf *)one;
        TString name = TString(leaf->GetBranch()->GetName()).Strip(TString::kTrailing, '.');
        if (name != leaf->GetName()) name = name + "/" + leaf->GetName();
        int length = leaf->IsA() == TLeafC::Class() ? 0 : leaf->GetLenStatic();
        if (leaf->GetLeafCount()) length = -length;
        part("branch " + name, TString::Format("%s %d", leaf->GetTypeName(), length));
      }
    } else if (histogram) axes(histogram);
    else if (auto efficiency = dynamic_cast<TEfficiency *>(object)) axes(efficiency->GetTotalHistogram());
    else if (kind && !kind->GetMerge())
      part("its content", TBufferJSON::ConvertToJSON(key->ReadObjectAny(kind), kind).MD5());
    delete object;
  }
}
void describe() {
  TString folder = gSystem->Getenv("MERGE_FOLDER");
  std::ifstream names((folder + "/names").Data());
  out = fopen(folder + "/contents", "w");
  for (std::string name; std::getline(names, name);) {
    TFile file(name.c_str());
    if (file.IsZombie()) gSystem->Exit(1);
    fprintf(out, "file\n");
    walk(&file, "");
  }
  fprintf(out, "end\n");
  fclose(out);
}
"""


def _contents_by_root(root: str, names: Sequence[str]) -> List[Contents]:
    """A macro needs no PyROOT, which works only with the Python that ROOT was built for."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        Path(folder, "describe.C").write_text(_MACRO)
        Path(folder, "names").write_bytes(os.fsencode("\n".join(names)))
        Path(folder, "contents").touch()
        _, said = _run([root, "-l", "-b", "-n", "-q", f"{folder}/describe.C"], MERGE_FOLDER=folder)
        lines = Path(folder, "contents").read_text("utf-8", "replace").splitlines()
    if lines[-1:] != ["end"]:
        print(said)
        raise Unfaithful("ROOT cannot list what the files hold")
    each: List[Contents] = []
    for what, *fields in (line.split("\t") for line in lines):
        if what == "file":
            each.append({})
        elif what == "item":
            item = each[-1][fields[0]] = Item(fields[1], float(fields[2]), {}, float(fields[3]))
            if "RNTuple" in item.kind:
                raise Unfaithful(f"{fields[0]} is an RNTuple, and checking those needs uproot")
        elif what == "part":
            item.shape[fields[0]] = fields[1]
    return each


def _open(name: str) -> Any:
    import uproot

    return uproot.open(Path(name), array_cache=None)  # In a str, a colon would begin an object's name.


def _contents_by_uproot(name: str) -> Contents:
    with _open(name) as file:
        return {path: _item(file.key(path)) for path in file.keys(cycle=False)}


def _item(key: Any) -> Item:
    kind = key.fClassName
    if TREE.match(kind):
        tree = key.get()
        counters = {branch.name for branch in _counters(tree).values()}
        shape = {
            f"branch {name.rstrip('.')}": "a count" if name in counters else branch.typename
            for name, branch in tree.items()
        }
        return Item(kind, tree.num_entries, shape)
    if HISTOGRAM.match(kind):
        histogram = key.get()
        members = histogram.all_members
        squares = sum(members.get("fBinSumw2", ())) or sum(members.get("fBinEntries", ()))
        return Item(kind, members["fEntries"], _axes(histogram), squares)
    if kind == "TEfficiency":
        return Item(kind, 0, _axes(key.get().member("fTotalHistogram")))
    if CONSTANT.match(kind):
        chunk, _ = key.get_uncompressed_chunk_cursor()
        return Item(kind, 0, {"its content": hashlib.sha256(bytes(chunk.raw_data)).hexdigest()})
    return Item("TDirectory" if DIRECTORY.match(kind) else kind)


def _counters(tree: Any) -> Dict[str, Any]:
    """Return, for each branch of arrays, the branch that has their lengths."""
    if "RNTuple" in tree.classname:
        return {}
    return {name: branch.count_branch for name, branch in tree.items() if branch.count_branch is not None}


def _axes(histogram: Any) -> Dict[str, str]:
    shape = {}
    for letter in "xyz":
        axis = histogram.member(f"f{letter.upper()}axis")
        labels = [(label.member("@fUniqueID"), str(label)) for label in axis.member("fLabels") or ()]
        shape[f"the bins of its {letter} axis"] = str([axis.edges().tolist(), sorted(labels)])
    return shape


def _merge_with_uproot(output: str, inputs: Sequence[str], expected: Contents) -> None:
    import uproot

    for path, item in expected.items():
        if ADDED_BY_HADD.match(item.kind):
            raise Unfaithful(f"{path} is a {item.kind}, which needs hadd, and the node has none")
    sums: Dict[str, Dict[str, Any]] = {}
    written: Dict[str, Any] = {}
    with _open(inputs[0]) as first:
        compression = first.file.compression
    with uproot.recreate(Path(output), compression=compression) as merged:
        for name in inputs:
            with _open(name) as file:
                for path in file.keys(cycle=False):
                    kind = expected[path].kind
                    try:
                        if TREE.match(kind):
                            written[path] = _extend(merged, path, written.get(path), file[path])
                        elif HISTOGRAM.match(kind):
                            sums[path] = _add(sums.get(path), file[path])
                        elif DIRECTORY.match(kind):
                            merged.mkdir(path)
                        elif path not in written:
                            written[path] = merged.copy_from(file, filter_name=path.__eq__)
                    except (TypeError, ValueError, NotImplementedError, uproot.DeserializationError) as error:
                        why = str(error).strip().partition("\n")[0]
                        raise Unfaithful(
                            f"{path} needs hadd, and the node has none. uproot says: {why}"
                        ) from None
        for path, members in sums.items():
            merged[path] = _histogram(path, expected[path].kind, members)


def _extend(merged: Any, path: str, target: Any, tree: Any) -> Any:
    """Append a tree's entries to `target`, which is made if it is None. uproot writes the counts itself."""
    if "RNTuple" in tree.classname:
        if target is None:
            target = merged.mkrntuple(path, tree.arrays(entry_stop=0).layout.form, tree.description)
        for arrays in tree.iterate(step_size=STEP) if tree.num_entries else ():
            target.extend(arrays)
        return target
    counters = {name: branch.name for name, branch in _counters(tree).items()}
    for branch in tree.branches:
        if branch.classname != "TBranch" or len(branch.member("fLeaves")) > 1:
            raise ValueError(f"it cannot write the branch {branch.name}, which is a {branch.typename}")
    names = {branch.name for branch in tree.branches} - {*counters.values()}
    if any(tree.member(member, none_if_missing=True) for member in ("fAliases", "fFriends", "fUserInfo")):
        raise ValueError("it cannot write aliases, friends or user info")
    if target is None:
        empty = tree.arrays(filter_name=names.__contains__, entry_stop=0, how=dict)
        types = {name: array.type.content for name, array in empty.items()}
        target = merged.mktree(path, types, tree.title, counter_name=lambda n: counters.get(n, f"n{n}"))
        print(f"The titles of the branches of {path} are not kept, since uproot cannot write them.")
    for arrays in tree.iterate(filter_name=names.__contains__, step_size=STEP, how=dict):
        target.extend(arrays)
    return target


def _add(total: Optional[Dict[str, Any]], histogram: Any) -> Dict[str, Any]:
    """Return the members of the sum. Without fSumw2, a bin's variance is its content."""
    import numpy
    import uproot

    members = dict(histogram.all_members)
    if histogram.member("fFunctions") or histogram.member("fBufferSize"):
        raise ValueError("it cannot add histograms that have functions, or entries in their buffer")
    [data] = histogram.base(uproot.models.TArray.Model_TArray)[:1] or histogram.bases[0].base(
        uproot.models.TArray.Model_TArray
    )
    members.update(dtype=numpy.asarray(data).dtype, data=numpy.asarray(data, float))
    if "fBinEntries" in members:
        members["fBinEntries"] = numpy.asarray(members["fBinEntries"], float)
    for squares, plain in (("fSumw2", "data"), ("fBinSumw2", "fBinEntries")):
        if squares in members:
            members[squares] = numpy.asarray(
                members[squares] if len(members[squares]) else abs(members[plain])
            )
    if total is None:
        return members
    added = re.compile(r"data|fEntries|fBinEntries|f(Bin)?Sumw2|fTsumw\w*")
    return {name: value + members[name] if added.fullmatch(name) else value for name, value in total.items()}


def _histogram(path: str, kind: str, members: Dict[str, Any]) -> Any:
    import uproot

    data = members["data"].astype(members["dtype"])
    if data.dtype.kind == "i" and (data != members["data"]).any():
        raise Unfaithful(f"the sum of {path} is too large for a {kind}")
    make = getattr(uproot.writing.identify, f"to_{re.sub('^(TH.).', lambda found: found[1] + 'x', kind)}")
    arguments = {name: members[name] for name in inspect.signature(make).parameters if name in members}
    return make(**{**arguments, "data": data})


if __name__ == "__main__":
    try:
        merge(sys.argv[2], sys.argv[3:])
    except Unfaithful as refusal:
        Path(sys.argv[1]).write_text(str(refusal), "utf-8", "replace")
        sys.exit(1)
