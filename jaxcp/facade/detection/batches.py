"""temporary"""

from jaxcp.detection import columns
from jaxcp.detection.deciding import CHANNEL_FIELDS


def find_in_each(series, questions):
    for i, (y, q) in enumerate(zip(series, questions)):
        t = columns.find_jointly(y[None].astype(float), q)
        yield i, t._replace(**{name: getattr(t, name)[0] for name in CHANNEL_FIELDS})
