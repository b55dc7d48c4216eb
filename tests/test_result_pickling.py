"""A result can be sent to another process."""

import pickle

import pandas as pd

import interp


def test_chair_result_survives_pickling(smolvlm, images):
    result = interp.compare(smolvlm, images[:2], {}, max_new_tokens=4)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(result)).table, result.table)
