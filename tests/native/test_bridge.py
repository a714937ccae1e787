import array

import pytest
import torch

from eagertrace.graph.runtime import bridge


def test_a_stamp_sees_each_word_and_byte():
    words, text = array.array("Q", [1, 2**63]), array.array("B", b"abcde")
    start, at = words.buffer_info()[0], text.buffer_info()[0]
    unchanged = bridge.stamp([(start, 1), (start + 8, 2**63)], [(at, b"ab"), (at + 2, b"cde")])
    for memory in (words, text):
        for index in range(len(memory)):
            assert unchanged()
            memory[index] += 1
            assert not unchanged()
            memory[index] -= 1


def test_a_stamp_reads_nothing_after_a_difference():
    word = array.array("Q", [1])
    assert not bridge.stamp([(word.buffer_info()[0], 2), (8, 0)], [(8, b"x")])()


@pytest.mark.parametrize("slot", [bridge.READ, bridge.WRITTEN])
def test_a_program_does_not_start_on_what_is_no_tensor(slot):
    frame = array.array("q", [0] * 6)
    launch = bridge.launcher([bridge.READ, slot])
    with pytest.raises(TypeError):
        launch(frame.buffer_info()[0], torch.ones(1), None)
