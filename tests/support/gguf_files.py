"""Rewrites a GGUF file with llama.cpp's own writer: in parts, or with other contents."""

from gguf import GGUFReader, GGUFValueType, GGUFWriter


def rewrite(source, path, *, parts=1, values=None, tensors=None, without=()):
    """Copy `source` to `path` with more `values` and `tensors`, and return the files written."""
    reader = GGUFReader(source)
    count = len(reader.tensors) + len(tensors or {})
    path.parent.mkdir(parents=True, exist_ok=True)
    fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    architecture = fields.pop("general.architecture").contents()
    writer = GGUFWriter(path, architecture, split_max_tensors=-(-count // parts) * (parts > 1))
    for name, field in fields.items():
        if name not in (*(values or {}), *without):
            inner = field.types[-1] if field.types[0] == GGUFValueType.ARRAY else None
            writer.add_key_value(name, field.contents(), field.types[0], inner)
    for name, value in (values or {}).items():
        (writer.add_string if isinstance(value, str) else writer.add_uint32)(name, value)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, data in (tensors or {}).items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)
