cpdef bint is_torch_tensor(value) except -1
cpdef owner_of(array)
