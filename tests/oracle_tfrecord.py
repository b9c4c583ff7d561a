"""Lets torchdata 0.9 read TFRecords, though protobuf no longer accepts its generated module.

The message classes are built again from the descriptor that the module holds.
"""

import ast
import sys
import types

from google.protobuf import descriptor_pb2, message_factory
from oracle import FOLDER, torchdata_iter

_NAME = "torchdata.datapipes.iter.util.protobuf_template._tfrecord_example_pb2"


def _messages():
    tree = ast.parse(FOLDER.joinpath(*_NAME.split(".")).with_suffix(".py").read_text())
    (call,) = (n.value for n in ast.walk(tree) if getattr(n, "arg", "") == "serialized_pb")
    encoded = ast.literal_eval(call.args[0]).encode("latin-1")
    found = message_factory.GetMessages([descriptor_pb2.FileDescriptorProto.FromString(encoded)])
    return types.SimpleNamespace(**{name.rpartition(".")[2]: cls for name, cls in found.items()})


messages = sys.modules[_NAME] = _messages()
TFRecordLoader = torchdata_iter.TFRecordLoader
