from kvcache import *  # noqa: F403
