"""From a parsed request to its jobs."""

from mtplx.server.openai import Completions
from mtplx.server.prepare import prepare
from tests.support.models import load


def test_a_seed_of_minus_one_is_random_although_the_server_has_a_seed(checkpoint):
    model = load(checkpoint(), seed=7)

    def seed_for(fields):
        handler = Completions({"prompt": "Hi", **fields}, model.name, model.tokenizer)
        return prepare(model, handler)[0][0].job.sequence.request.options.sampling.seed

    assert (seed_for({}), seed_for({"seed": -1})) == (7, None)
