from constrain import *  # noqa: F403
