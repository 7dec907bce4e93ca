"""DLPack with real clients. The arguments are the class of tests and the library's path."""

import ctypes
import sys
import unittest
import weakref

import numpy

HOST, DEVICE, SHARED = range(3)
CYCLES = 400_000_000
NAME, USED = b"dltensor_versioned", b"used_dltensor_versioned"
ASK = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)

usm = ctypes.CDLL(sys.argv.pop())
usm.produce.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_ssize_t, ctypes.c_void_p]
usm.produce.restype = ctypes.c_void_p
usm.consume.restype = ctypes.c_char_p
api = ctypes.pythonapi
api.PyCapsule_New.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p]
api.PyCapsule_New.restype = ctypes.py_object
api.PyCapsule_GetPointer.argtypes = [ctypes.py_object, ctypes.c_char_p]
api.PyCapsule_GetPointer.restype = ctypes.c_void_p
api.PyCapsule_SetName.argtypes = [ctypes.py_object, ctypes.c_char_p]


class Producer:
    def __init__(self, kind, rows=2):
        self.kind, self.rows, self.address = kind, rows, ctypes.c_size_t()

    def __dlpack_device__(self):
        device = (ctypes.c_int32 * 2)()
        usm.describe(ctypes.c_size_t(self.kind), device)
        return tuple(device)

    def __dlpack__(self, stream=None, **_):
        stream = -1 if stream is None else stream
        tensor = usm.produce(self.kind, self.rows, stream, ctypes.byref(self.address))
        return api.PyCapsule_New(tensor, NAME, None)


def consume(array, has_stream=False):
    """The sum that usm saw, or why it refused."""

    def ask(stream):
        capsule = array.__dlpack__(stream=stream if has_stream else None, max_version=(1, 0))
        tensor = api.PyCapsule_GetPointer(capsule, NAME)
        api.PyCapsule_SetName(capsule, USED)
        return tensor

    total = ctypes.c_int32()
    refusal = usm.consume(ASK(ask), ctypes.byref(total))
    array = None  # The callback is collected late, and must not keep it.
    return refusal.decode() if refusal else total.value


def check_numpy_reads(test, kind):
    producer = Producer(kind)
    array = numpy.from_dlpack(producer)
    test.assertEqual(array.tolist(), [[0, 1, 2], [3, 4, 5]])
    test.assertEqual((array.ctypes.data, array.dtype), (producer.address.value, numpy.int32))
    test.assertEqual(usm.settle(), 24)
    del array
    test.assertEqual(usm.settle(), 0)


class NumPy(unittest.TestCase):
    def test_export_waits_shares_and_frees(self):
        for kind in (HOST, DEVICE, SHARED):
            check_numpy_reads(self, kind)

    def test_empty_tensors(self):
        self.assertEqual(numpy.from_dlpack(Producer(HOST, rows=0)).shape, (0, 3))
        self.assertEqual(consume(numpy.zeros((0, 3), numpy.int32)), 0)

    def test_import_shares_just_the_view(self):
        array = numpy.arange(8, dtype=numpy.int32).reshape(4, 2)
        self.assertEqual(consume(array[1:3]), 2 + 3 + 4 + 5)
        usm.settle()
        self.assertEqual(array.ravel().tolist(), [0, 1, 7, 7, 7, 7, 6, 7])

    def test_import_keeps_the_array_until_its_work_has_ended(self):
        whole, seen = numpy.zeros(4, numpy.int32), []
        view = whole[:]
        weakref.finalize(view, lambda: seen.append(whole.tolist()))
        consume(view)
        del view
        usm.settle()
        self.assertEqual(seen, [[7, 7, 7, 7]])

    def test_import_refuses_what_is_no_buffer(self):
        square = numpy.zeros((4, 4), numpy.int32)
        frozen = square.copy()
        frozen.flags.writeable = False
        for array, words in [
            (square.T, "row-major"),
            (square[:, :2], "row-major"),
            (square.astype(numpy.float32), "is not i32"),
            (frozen, "read-only"),
            (numpy.zeros(9, numpy.uint8)[1:].view(numpy.int32), "not a multiple of 4"),
        ]:
            self.assertIn(words, consume(array))


class PyTorch(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        global torch
        import torch

        # Loading a kernel waits for the device, which would hide a race.
        torch.ones(6, dtype=torch.int32, device="cuda").fill_(2).clone()
        torch.cuda._sleep(1)
        torch.cuda.synchronize()

    def test_export_holds_the_consumers_stream_and_not_the_cpu(self):
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                producer = Producer(DEVICE)
                tensor = torch.from_dlpack(producer)
                self.assertFalse(stream.query())
                self.assertEqual(tensor.tolist(), [[0, 1, 2], [3, 4, 5]])
                self.assertEqual(tensor.data_ptr(), producer.address.value)
                del tensor
            self.assertEqual(usm.settle(), 0)

    def test_a_deleted_export_outlasts_the_consumers_work(self):
        with torch.cuda.stream(torch.cuda.Stream()):
            copy = torch.ones((2, 3), dtype=torch.int32, device="cuda")
            tensor = torch.from_dlpack(Producer(DEVICE))
            torch.cuda._sleep(CYCLES)
            copy.copy_(tensor)
            del tensor
            usm.scribble(ctypes.c_size_t(6))
            self.assertEqual(copy.tolist(), [[0, 1, 2], [3, 4, 5]])

    def test_import_waits_for_the_producers_stream(self):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.ones(6, dtype=torch.int32, device="cuda")
            torch.cuda._sleep(CYCLES)
            tensor.fill_(2)
            self.assertEqual(consume(tensor[2:], has_stream=True), 8)
            usm.settle()
            self.assertEqual(tensor.tolist(), [2, 2, 7, 7, 7, 7])

    def test_pageable_memory_is_refused(self):
        self.assertIn("cannot reach", consume(torch.ones(6, dtype=torch.int32)))

    def test_numpy_reads_pinned_and_managed_memory(self):
        for kind in (HOST, SHARED):
            check_numpy_reads(self, kind)


unittest.main()
