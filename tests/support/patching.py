from unittest import mock


def patch(owner, name, value):
    """Replace an attribute for the rest of this process's life, as a rank may.

    Unlike an assignment, this fails once the attribute has been renamed.
    """
    mock.patch.object(owner, name, value).start()
