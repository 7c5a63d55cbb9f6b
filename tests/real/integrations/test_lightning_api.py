from harness import api


def test_the_integration_offers_what_was_promised():
    assert list(api.describe_module(api.NEEDS_LIGHTNING)) == api.recorded(lightning=True)
