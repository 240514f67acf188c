import math
import os
import pickle
import socket
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from llmctl.runtime.artifact.choice import Choice
from llmctl.runtime.parallel.follower import Follower
from llmctl.runtime.parallel.leader import Leader
from llmctl.runtime.parallel.link import Kind, Link
from llmctl.runtime.parallel.messages import Failure, Job, pack, unpack


def test_gathered_values_keep_their_types():
    ours, theirs = socket.socketpair()
    leader, follower = Leader([Link(ours)]), Follower(Link(theirs), 1, 2, speaks=False)
    pairs = [(None, None), (True, False), (2**40, 0), (0.5, math.inf), ("", "é")]
    try:
        with ThreadPoolExecutor(1) as pool:
            for pair in (*pairs, (Choice("torch", "asked"), Choice("tensorrt", "plans"))):
                followed = pool.submit(follower.gather, pair[1])
                assert repr(leader.gather(pair[0])) == repr(followed.result(10)) == repr(list(pair))
    finally:
        leader.send(Kind.LEAVE)  # First, since a follower that is told of a failure ends its process.
        leader.close()


def test_a_job_may_name_a_folder_that_is_not_utf8():
    job = Job(os.fsencode("/caf\udce9"), "digest", {"build": {"targets": ["sm89"]}})
    assert unpack(pack(job), Job) == job


@pytest.mark.parametrize("payload", [pack(Failure("no", False)), pickle.dumps(len)])
def test_another_message_than_the_expected_one_is_refused(payload):
    with pytest.raises(msgspec.DecodeError):
        unpack(payload, Job)
