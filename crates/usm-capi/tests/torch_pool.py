"""PyTorch on the pool, on a GPU. The argument is the library's path."""

import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parent.parent / "python"))
import usm_torch

POOL = usm_torch.install(sys.argv.pop())
MIB = 1 << 20
CYCLES = 200_000_000


def full(value, mib=64):
    return torch.full((mib * MIB,), value, dtype=torch.uint8, device="cuda")


class Pool(unittest.TestCase):
    def setUp(self):
        # Loading a kernel waits for the device, which would hide a race.
        full(0).clone().max().item()
        torch.cuda._sleep(1)
        torch.cuda.empty_cache()

    def test_tensors_are_counted_and_given_back(self):
        x = full(1)
        self.assertEqual(POOL.stats()["live_bytes"], 64 * MIB)
        self.assertEqual(torch.empty(0, device="cuda").numel(), 0)
        del x
        torch.cuda.empty_cache()
        self.assertEqual(POOL.stats()["reserved_bytes"], 0)

    def late_read(self, records):
        side = torch.cuda.Stream()
        x, copy = full(1), full(0)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            if records:
                x.record_stream(side)
            torch.cuda._sleep(CYCLES)
            copy.copy_(x)
        del x
        full(2)
        side.synchronize()
        return copy.max().item()

    def test_record_stream_covers_work_up_to_the_free(self):
        self.assertEqual(self.late_read(records=True), 1)

    def test_without_record_stream_that_work_is_overtaken(self):
        self.assertEqual(self.late_read(records=False), 2)

    def test_another_stream_reuses_busy_memory_only_after_its_work(self):
        copy = full(0)
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            other = torch.cuda.Stream()
            with torch.cuda.stream(stream):
                x = full(1)
                torch.cuda.synchronize()
                self.limit(POOL.stats()["reserved_bytes"])
                torch.cuda._sleep(CYCLES)
                copy.copy_(x)
                del x
            with torch.cuda.stream(other):
                full(2)
            torch.cuda.synchronize()
            self.assertTrue(copy.cpu().eq(1).all())

    def limit(self, size):
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((size + MIB) / total)
        self.addCleanup(torch.cuda.set_per_process_memory_fraction, 1.0)

    def test_running_out_raises_and_the_device_stays_usable(self):
        self.limit(128 * MIB)
        with self.assertRaisesRegex(RuntimeError, "CUDA out of memory.*256.0 MiB requested"):
            full(1, 256)
        self.assertEqual(full(3).max().item(), 3)

    def test_capture_is_refused(self):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            self.assertRaisesRegex(RuntimeError, "usm: CUDA graphs", graph.capture_begin)

    def test_threads_and_streams_keep_their_values(self):
        def work(value):
            with torch.cuda.stream(torch.cuda.Stream()):
                sums = [full(value, 1 + size % 7).min() for size in range(200)]
                return set(torch.stack(sums).tolist())

        with ThreadPoolExecutor(4) as threads:
            self.assertEqual(list(threads.map(work, range(8))), [{it} for it in range(8)])


unittest.main()
