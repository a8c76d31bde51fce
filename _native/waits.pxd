from aiotensor._native.graph cimport Agenda, Node


# Edges may cross from one runtime to another, so a search starts from all of them. These need the GIL only.
cdef void list_agenda(Agenda* agenda) noexcept
cdef void unlist_agenda(Agenda* agenda) noexcept

# What to say after "pending". It takes the lock.
cdef str explain(Node* node)
