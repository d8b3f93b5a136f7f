from .candidates import Candidates as Candidates
from .candidates import Certificate as Certificate
from .candidates import Sample as Sample
from .decision import Decision as Decision
from .rule import Rule as Rule
from .rule import Share as Share
from .scoring import Choices as Choices
from .scoring import Form as Form
