"""Copies of a GGUF with other metadata or in shards."""

import gguf


def rewrite(source, target, changes=None, *, tensors_per_shard=0):
    """Copy `source` and return the paths written. A change of None removes its key."""
    reader = gguf.GGUFReader(source)
    fields = {key: f for key, f in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: field.contents() for key, field in fields.items()} | (changes or {})
    writer = gguf.GGUFWriter(
        target, values.pop("general.architecture"), split_max_tensors=tensors_per_shard
    )
    for key, value in values.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(target.parent.glob(f"{target.stem}-0*.gguf")) if tensors_per_shard else [target]
