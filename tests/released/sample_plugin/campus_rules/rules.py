from worker.errors import Refuse, SettingsError
from worker.reading import convert
from worker.settings import Settings
from worker.settings.base import Positive, Section


class Rules(Section, frozen=True):
    max_core_hours: Positive = 1000
    homes: dict[str, str] = {}


def read_rules(settings: Settings) -> Rules:
    try:
        return convert(settings.plugins.get("campus", {}), Rules)
    except Refuse as error:
        raise SettingsError(f"Settings: plugins.campus: {error}") from None
