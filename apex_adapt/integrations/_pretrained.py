"""Where stored models look for `_save_pretrained`."""

from ..amp._pretrained import _save_pretrained as _save_pretrained
