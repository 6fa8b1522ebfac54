package qp
